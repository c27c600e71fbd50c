"""`w2v doctor`: whether this machine can train, and how fast, before a long job is queued."""
