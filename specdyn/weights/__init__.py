"""Find the matrices of a model, and read and save its weights without changing it."""
