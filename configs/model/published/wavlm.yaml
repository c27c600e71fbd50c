# @package _global_
# WavLM Base, without a recipe for pre-training. checkpoint= brings its own sizes.
defaults:
  - /schema/model_wavlm@model
  - _self_
  - override /task: masked_contrastive
