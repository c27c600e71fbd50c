# @package _global_
# DinoSR Base, with the optimiser that SpidR's authors trained it with in bf16.
defaults:
  - /schema/model_data2vec@model
  - _self_
  - override /task: dinosr_base

model:
  dropout_inputs: 0.0
loader:
  crop_seconds: 20.0
optim:
  schedule: tri_stage
  lr: 0.0005
  warmup_updates: 12000
  final_share: 0.01
  betas: [0.9, 0.95]
  eps: 1.0e-6
  weight_decay: 0.01
  clip_norm: 10.0
trainer:
  batch_seconds: 3800.0  # 3.8M samples on each of 16 GPUs
  cpu_micro_batch_seconds: 60.0
  max_updates: 400000
  paper_hours: 422222
  patience: 10000
