# @package _global_
# The task's own settings as they stand: no search for a layer, no early stopping and no averaging.
valid_share: 0.1
task:
  recipe: basic
