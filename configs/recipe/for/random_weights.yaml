# @package _global_
# Added to every recipe without a checkpoint. Random weights have no best layer, and all of them
# must learn from the start.
task:
  layer: c
  unfreeze_after: 0
  encoder_lr_ratio: 1.0
  freeze_convolutions: false
