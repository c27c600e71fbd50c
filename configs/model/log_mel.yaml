# @package _global_
# No encoder: the baseline for fine-tuning.
defaults:
  - /schema/model_log_mel@model
