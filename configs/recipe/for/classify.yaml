# @package _global_
# Added to every recipe for task=classify. A mask in time could hide all of a short word, and a
# change of speed would change the speaker.
task:
  layer: auto
  learn_held_out: true
  standardise: false
  standardise_channels: true
  time_mask_share: 0.0
  channel_mask_share: 0.2
  mask_prob: 0.0
  mask_channel_prob: 0.0
  layerdrop: 0.0
optim:
  warmup_updates: null
augment:
  speeds: []
trainer:
  average_best: 1
