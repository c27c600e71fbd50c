# @package _global_
# WavLM Base. checkpoint= or init_from= brings its own sizes.
defaults:
  - /schema/model_wavlm@model
  - published/recipe
  - _self_
  - override /task: best_rq_spans
