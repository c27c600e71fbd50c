# @package _global_
# The large model, as fairseq's large_audio_only_task.yaml trains it.
defaults:
  - data2vec2_base
  - _self_
  - override /task: data2vec2_large

model:
  width: 1024
  layers: 24
  heads: 16
optim:
  lr: 0.0004
  warmup_updates: 10000
  clip_norm: 1.0
trainer:
  batch_seconds: 960.0  # 320,000 samples on each of 48 GPUs
  max_updates: 600000
  paper_hours: 160000
