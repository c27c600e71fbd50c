# Binary cross-entropy against sampled negatives, as in the wav2vec paper.
defaults:
  - /schema/task_wav2vec@_here_
