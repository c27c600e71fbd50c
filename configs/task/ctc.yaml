# @package _global_
defaults:
  - /schema/task_ctc@task
  - /recipe/finetuning
  - /head/conv
