# @package _global_
# w2v-BERT 2.0, without a recipe for pre-training. checkpoint= brings its own sizes.
defaults:
  - /schema/model_w2v_bert@model
  - _self_
  - override /task: masked_contrastive
