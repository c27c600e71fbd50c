# An easier task, which a small wav2vec 2.0 can learn in minutes.
defaults:
  - masked_contrastive
  - _self_

span_size: 4
mask_share: 0.35
num_negatives: 20
