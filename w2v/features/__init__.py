"""Using a trained model: extraction, its writers, and probes."""
