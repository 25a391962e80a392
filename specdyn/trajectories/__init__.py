"""Paths of singular vectors and biases: alignment, sphere fits, null models and PCA."""
