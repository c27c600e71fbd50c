"""Transcripts: normalisation, tokens, lexicons and error rates."""
