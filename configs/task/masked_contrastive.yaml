# Spans of 200 ms, as in wav2vec 2.0.
defaults:
  - /schema/task_masked_contrastive@_here_
