"""Run a text many times, each with some activations replaced."""
