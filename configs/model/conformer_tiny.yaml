# @package _global_
# Twenty minutes on one core. It loses to log-mel on the digit probe, and ties for a recogniser.
defaults:
  - /schema/model_conformer@model
  - _self_
  - override /task: masked_short_patches

model:
  width: 128
  layers: 3
  heads: 4
  kernel: 15
  feed_forward: 384
  subsampling_channels: 32
  dropout: 0.0
  dropout_attention: 0.0
  final_dim: 64
  vq_type: none
loader:
  crop_seconds: 4.0
optim:
  lr: 0.0015
  warmup_updates: 200
  betas: [0.9, 0.98]
  weight_decay: 0.01
  clip_norm: 1.0
trainer:
  batch_seconds: 16.0
  max_updates: 8000
  log_every: 100
  validate_every: 1000
  save_every: 1000
  patience: 1500
