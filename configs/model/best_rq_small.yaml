# @package _global_
# An encoder for minutes of labels, from twenty minutes on one core.
defaults:
  - /schema/model_convnet@model
  - _self_
  - override /task: best_rq_cepstra

loader:
  crop_seconds: 8.0
optim:
  lr: 0.003
  warmup_updates: 200
  betas: [0.9, 0.98]
  weight_decay: 0.01
  clip_norm: 5.0
trainer:
  batch_seconds: 32.0
  max_updates: 8000
  log_every: 100
  validate_every: 1000
  save_every: 1000
  patience: 1500
