# @package _global_
# NeMo's default size and schedule. It assumes batches of 2,000 utterances; this is one GPU's share.
defaults:
  - /schema/model_conformer@model
  - _self_
  - override /task: masked_patches

loader:
  crop_seconds: 16.0
optim:
  schedule: inverse_sqrt
  lr: 0.0014
  warmup_updates: 25000
  betas: [0.9, 0.98]
  weight_decay: 0.001
  clip_norm: 1.0
trainer:
  batch_seconds: 256.0
  patience: 10000
