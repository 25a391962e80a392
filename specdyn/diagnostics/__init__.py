"""Metrics and comparisons of whole runs, models and checkpoints."""
