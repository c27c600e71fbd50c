# An easier task, which a small Conformer can learn in minutes.
defaults:
  - masked_patches
  - _self_

patch_size: 12
mask_share: 0.35
channel_masks: 2
channel_mask_size: 12
num_negatives: 20
