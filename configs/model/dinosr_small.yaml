# @package _global_
# best_rq_small's encoder, for five minutes on one core.
defaults:
  - best_rq_small
  - _self_
  - override /task: dinosr_short_spans

trainer:
  max_updates: 1500
