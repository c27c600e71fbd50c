# @package _global_
# wav2vec 2.0 Large on 100 hours of labels, as fairseq's file has it.
defaults:
  - paper
  - _self_

task: {mask_prob: 0.5, mask_channel_prob: 0.5, layerdrop: 0.1, unfreeze_after: 10000}
optim: {lr: 3.0e-5}
trainer: {max_updates: 80000}
