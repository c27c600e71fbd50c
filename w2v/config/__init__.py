"""From presets, experiment files, typed words and Python arguments to one set of settings."""
