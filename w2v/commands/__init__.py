"""One file a command: its settings, its inputs and its output."""
