# @package _global_
# HuBERT Base, without a recipe for pre-training. checkpoint= brings its own sizes.
defaults:
  - /schema/model_hubert@model
  - _self_
  - override /task: masked_contrastive
