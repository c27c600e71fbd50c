"""Moved to w2v.checkpoints.convert.importing."""

from w2v.checkpoints.convert.importing import ctc_vocabulary

__all__ = ["ctc_vocabulary"]
