# @package _global_
# The task's own settings as they stand: no search for a layer, no early stopping and no averaging.
task:
  recipe: basic
