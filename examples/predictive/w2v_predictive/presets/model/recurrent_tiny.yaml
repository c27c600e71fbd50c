# @package _global_
# Learns in a minute on a CPU.
defaults:
  - recurrent
  - _self_

model:
  width: 64
  layers: 2
loader:
  crop_seconds: 1.0
optim:
  lr: 0.003
  warmup_updates: 20
trainer:
  batch_seconds: 8.0
  max_updates: 300
  log_every: 20
  validate_every: 100
