"""A run: build.py sets it up, trainer.py loops, and step.py makes one update."""
