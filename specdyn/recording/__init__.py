"""The recorder, its store, and the runs read from it."""
