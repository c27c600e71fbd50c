# @package _global_
# Useful features from twenty minutes on two cores. The early layers run at thousands of frames a
# second, so they are narrow; many small updates learn more in that time than a few large ones.
defaults:
  - /schema/model_wav2vec@model
  - _self_
  - override /task: wav2vec_infonce

model:
  conv_feature_layers: [[32, 10, 5], [64, 8, 4], [128, 4, 2], [128, 4, 2], [256, 4, 2]]
  conv_aggregator_layers: [[256, 2, 1], [256, 3, 1], [256, 4, 1], [256, 5, 1]]
loader:
  crop_seconds: 2.0
optim:
  lr: 0.001
  warmup_updates: 100
  betas: [0.9, 0.98]
  weight_decay: 0.01
trainer:
  batch_seconds: 8.0
  max_updates: 10000
  log_every: 100
  validate_every: 1000
  save_every: 1000
  patience: 1000
