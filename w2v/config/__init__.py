"""From presets, checkpoints, stored runs and the user's words to one set of settings."""
