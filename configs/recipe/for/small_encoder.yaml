# @package _global_
# Added to recipe=full for a convnet. It needs a far higher learning rate, has 40 ms frames, and
# learns its few labels by heart unless they are played at many speeds.
model:
  dropout: 0.1
task:
  layerdrop: 0.0
  mask_prob: 0.3
  mask_length: 2
  mask_channel_prob: 0.1
optim:
  lr: 0.001
augment:
  speeds: [0.85, 0.9, 0.95, 1.0, 1.05, 1.1, 1.15]
