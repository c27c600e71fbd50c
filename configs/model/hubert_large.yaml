# @package _global_
# The paper's large model. Its batch is 128 times this one.
defaults:
  - hubert_base
  - _self_
  - override /task: hubert_large

model:
  normalize: true
  normalize_epsilon: 1.0e-5
  conv_norm: layer
  conv_gradient: 1.0
  norm_first: true
  width: 1024
  layers: 24
  heads: 16
  dropout: 0.0
  dropout_attention: 0.0
  dropout_inputs: 0.0
optim:
  lr: 0.0015
  clip_norm: 1.0
trainer:
  batch_seconds: 56.25
  cpu_micro_batch_seconds: 40.0
