"""The code that runs where the weights are, as nnsight traces.

All of it is shipped by value to NDIF and may run in its sandbox. So it is made of functions and plain data, imports
only torch, numpy and nnsight when it runs, sets no hook, writes no weight, never stops a trace early, and assigns every
change back to the module. Every trace starts in `tracing.run_trace`.
"""
