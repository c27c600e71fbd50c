# @package _global_
defaults:
  - /schema/task_lfmmi@task
  - /recipe/finetuning
  - /head/tdnnf
