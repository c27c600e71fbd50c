# @package _global_
defaults:
  - /schema/task_classify@task
  - /recipe/finetuning
  - /head/linear
  - _self_

loader:
  crop_seconds: 30.0
