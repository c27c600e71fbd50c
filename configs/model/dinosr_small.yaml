# @package _global_
# best_rq_small's encoder, for five minutes on one core.
defaults:
  - best_rq_small
  - _self_
  - override /task: dinosr_short_spans

optim:
  weight_decay: 0.2
trainer:
  precision: fast
  max_updates: 2500
