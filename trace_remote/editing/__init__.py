"""Change what a model holds true, check the change, and measure how good it is."""
