"""Features and units on disk."""
