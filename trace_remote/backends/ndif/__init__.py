"""A model on an NDIF server."""
