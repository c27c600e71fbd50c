# @package _global_
# The base model, as fairseq's base_audio_only_task.yaml trains it.
defaults:
  - /schema/model_data2vec2@model
  - _self_
  - override /task: data2vec2_base

loader:
  crop_seconds: 20.0
optim:
  schedule: cosine
  lr: 0.00075
  warmup_updates: 8000
  warmup_init_lr: 0.0
  min_lr: 0.0
  betas: [0.9, 0.98]
  eps: 1.0e-6
  weight_decay: 0.01
trainer:
  batch_seconds: 500.0  # 1M samples on each of 8 GPUs
  cpu_micro_batch_seconds: 20.0  # the blocks see four times as many frames as the audio has
  max_updates: 400000
  paper_hours: 55556
  patience: 10000
