"""Fitting a new run to its corpus, its machine and the model that it starts from."""
