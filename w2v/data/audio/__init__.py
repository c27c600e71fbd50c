"""Opening, decoding and resampling audio."""
