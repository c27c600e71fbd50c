# @package _global_
# data2vec-audio Base, without a recipe for pre-training. checkpoint= brings its own sizes.
defaults:
  - /schema/model_data2vec@model
  - _self_
  - override /task: masked_contrastive
