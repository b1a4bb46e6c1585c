"""What editors need from a model: keys, optimised values, and a sketch of its weights."""
