"""The stored format, and conversion from and to other toolkits."""

from w2v.checkpoints.loading import CheckpointSource, open_checkpoint

__all__ = ["CheckpointSource", "open_checkpoint"]
