# @package _global_
# wav2vec 2.0 Large on ten minutes of labels, as fairseq's file has it.
defaults:
  - paper
  - _self_

task: {mask_prob: 0.65, mask_channel_prob: 0.25, layerdrop: 0.1, unfreeze_after: 10000}
optim: {lr: 1.0e-4}
trainer: {max_updates: 13000}
