"""Moved to w2v.text.transcripts."""

from w2v.text.transcripts import difference, listing, unspoken

__all__ = ["difference", "listing", "unspoken"]
