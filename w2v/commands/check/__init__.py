"""`w2v check`: what a run would make of a corpus, and what it would need."""
