"""OLD: tests/checkpoints/test_fairseq_updates.py imports this."""

from w2v.training.step import PhaseTimes  # noqa: F401
