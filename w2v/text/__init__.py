"""Tokens, lexicons, graphs, decoding and error rates."""
