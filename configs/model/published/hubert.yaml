# @package _global_
# HuBERT Base. checkpoint= or init_from= brings its own sizes.
defaults:
  - /schema/model_hubert@model
  - published/recipe
  - _self_
  - override /task: best_rq_spans
