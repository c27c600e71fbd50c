"""From scores to words: the beam search, n-grams, confidence and forced alignment."""
