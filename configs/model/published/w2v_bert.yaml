# @package _global_
# w2v-BERT 2.0. checkpoint= or init_from= brings its own sizes.
defaults:
  - /schema/model_w2v_bert@model
  - published/recipe
  - _self_
  - override /task: best_rq_spans
