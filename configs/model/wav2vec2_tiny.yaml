# @package _global_
# A first look at wav2vec 2.0, in twenty minutes on one core. It loses to log-mel in every test.
defaults:
  - /schema/model_wav2vec2@model
  - _self_
  - override /task: masked_short_spans

model:
  normalize: true
  conv_feature_layers: [[32, 10, 5], [64, 8, 4], [64, 4, 2], [64, 4, 2], [96, 4, 2], [96, 2, 2]]
  width: 128
  layers: 2
  heads: 4
  feed_forward: 384
  position_kernel: 16
  position_groups: 4
  norm_first: true
  dropout: 0.0
  dropout_attention: 0.0
  dropout_inputs: 0.0
  final_dim: 64
  vq_vars: 64
  vq_dim: 64
  vq_temp: [2.0, 0.5, 0.9995]
loader:
  crop_seconds: 4.0
optim:
  lr: 0.001
  warmup_updates: 200
  betas: [0.9, 0.98]
  weight_decay: 0.01
  clip_norm: 1.0
trainer:
  batch_seconds: 8.0
  max_updates: 10000
  log_every: 100
  validate_every: 1000
  save_every: 1000
  patience: 1500
