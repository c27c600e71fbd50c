"""From files on disk to batches: lists, audio, the corpus index, the plan and the loader."""
