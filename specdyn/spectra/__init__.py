"""Singular values and leading singular vectors."""
