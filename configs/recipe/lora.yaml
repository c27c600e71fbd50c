# @package _global_
# recipe=full, but only low-rank adapters and the head learn.
defaults:
  - full
  - _self_

task:
  recipe: lora
  lora_rank: 16
optim:
  lr: 1.0e-3
trainer:
  share_frozen: true
