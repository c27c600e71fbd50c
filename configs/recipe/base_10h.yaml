# @package _global_
# wav2vec 2.0 Base on ten hours of labels, as fairseq's file has it.
defaults:
  - paper
  - _self_

task: {mask_prob: 0.65, mask_channel_prob: 0.5, layerdrop: 0.05, unfreeze_after: 10000}
optim: {lr: 5.0e-5}
trainer: {max_updates: 20000}
