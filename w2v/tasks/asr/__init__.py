"""The tasks that learn from transcripts."""
