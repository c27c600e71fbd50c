# @package _global_
# A small head on a frozen encoder's cached features. The length and batch follow the labels.
valid_share: 0.1
task:
  recipe: frozen
  scale_to_labels: true
  layer: auto
  standardise: false
  standardise_channels: true
trainer:
  precision: fast
  early_stop: 8
  average_best: 5
  share_frozen: true
