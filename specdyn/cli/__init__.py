"""The `specdyn` command."""
