# @package _global_
# data2vec-audio Base. checkpoint= or init_from= brings its own sizes.
defaults:
  - /schema/model_data2vec@model
  - published/recipe
  - _self_
  - override /task: best_rq_spans
