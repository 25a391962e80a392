"""Spectral edits: what they compute, how they reach a model, and what they do to its accuracy."""
