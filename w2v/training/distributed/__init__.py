"""Ranks: starting them, their collective calls, and ending them when one fails."""
