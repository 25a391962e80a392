"""Every public function and command, on a small input and on one ten times larger."""
