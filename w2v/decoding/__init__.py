"""From scores to words: beam search, WFST search, n-grams and graphs."""
