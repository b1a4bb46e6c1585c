"""Faster matrix products and memory on a CPU."""
