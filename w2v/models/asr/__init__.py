"""Acoustic heads, and the recogniser that joins one to an encoder."""
