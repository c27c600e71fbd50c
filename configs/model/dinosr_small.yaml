# @package _global_
# best_rq_small's encoder, for a quarter of an hour on one core.
defaults:
  - best_rq_small
  - _self_
  - override /task: dinosr_short_spans

trainer:
  max_updates: 3000
