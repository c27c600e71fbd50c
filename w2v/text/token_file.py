"""Moved to w2v.text.lexicon."""

from w2v.text.lexicon import read_tokens

__all__ = ["read_tokens"]
