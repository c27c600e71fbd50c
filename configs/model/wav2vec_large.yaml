# @package _global_
# fairseq's recipe: 32.5M parameters. Its batch is per GPU there, so scale it with your ranks.
defaults:
  - /schema/model_wav2vec@model
  - _self_

loader:
  crop_seconds: 9.375  # 150,000 samples
optim:
  lr: 0.005
  warmup_updates: 500
trainer:
  batch_seconds: 93.75  # 1.5M samples
  max_updates: 400000
