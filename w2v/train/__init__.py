"""The trainer. Read `loop.py` for a run and `step.py` for one update."""
