"""What the nullspace experiments share: options, presets, data, networks, training and scoring."""
