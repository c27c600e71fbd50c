"""Using a trained model: extraction, probes and transcription."""
