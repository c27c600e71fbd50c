"""`w2v units`: k-means labels for every frame of a corpus."""
