"""Experiments whose corrupted run is a second prompt."""
