"""Moved to w2v.models.limits."""

from w2v.models.limits import SkipRandomWeights, shapes_only

__all__ = ["SkipRandomWeights", "shapes_only"]
