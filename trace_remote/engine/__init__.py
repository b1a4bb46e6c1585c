"""Run interventions as nnsight traces, here or on NDIF."""
