# @package _global_
# Added to every recipe that keeps a recogniser's head. The validation set must be large enough to
# show whether the run has become worse than its start.
valid_share: 0.1
