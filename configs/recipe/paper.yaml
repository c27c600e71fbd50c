# @package _global_
# What fairseq's fine-tuning files share. Choose one of base_* and large_*, which add the rest.
defaults:
  - full
  - _self_

task:
  scale_to_labels: false
  unfreeze_after: 10000
  onorm: none
optim:
  clip_norm: 0.0
trainer:
  batch_seconds: 1600.0
  max_updates: 13000
  log_every: 200
  validate_every: 1000
  early_stop: null
  average_best: 1
  patience: 13000
