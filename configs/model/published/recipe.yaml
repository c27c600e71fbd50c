# @package _global_
# Pre-training for a published encoder that has no preset. init_from= fits it to the corpus.
loader:
  crop_seconds: 15.625
optim:
  schedule: polynomial
  lr: 0.0005
  warmup_updates: 32000
  betas: [0.9, 0.98]
  eps: 1.0e-6
  weight_decay: 0.01
  clip_norm: 10.0
trainer:
  batch_seconds: 87.5
