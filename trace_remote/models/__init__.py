"""Load a model; find its blocks, modules and embeddings; turn text into token spans."""
