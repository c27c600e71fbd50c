# @package _global_
# wav2vec 2.0's own fine-tuning. The length, batch, freeze and head's rate follow the labels.
valid_share: 0.1
task:
  recipe: full
  scale_to_labels: true
  standardise: false
  head:
    layers: []
  unfreeze_after: 0
  freeze_convolutions: true
  encoder_lr_ratio: 1.0
  time_mask_share: 0.0
  channel_mask_share: 0.0
  mask_prob: 0.65
  mask_channel_prob: 0.25
  layerdrop: 0.1
optim:
  schedule: tri_stage
  lr: 1.0e-4
  warmup_updates: null
  weight_decay: 0.0
trainer:
  precision: fast
  early_stop: 6
  average_best: 3
  save_every: 1000
