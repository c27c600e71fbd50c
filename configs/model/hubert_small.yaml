# @package _global_
# best_rq_small's encoder and recipe, on units. It is best on those of a large published encoder.
defaults:
  - best_rq_small
  - _self_
  - override /task: hubert_short_spans
