"""OLD: tests/training/test_default_run.py imports this."""

from w2v.recipes.fit import compare_with_paper  # noqa: F401
