"""Editors that are trained: small networks that turn the gradient of a request into a change of the weights."""
