"""A run, once recipes/set_up.py has built it: trainer.py loops, and step.py makes one update."""
