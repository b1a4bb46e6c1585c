"""What editors need from a model: keys, optimised values, and changes made on activations."""
