"""Score and generate text."""
