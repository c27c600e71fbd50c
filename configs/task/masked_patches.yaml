# Patches of time and bands of frequency, as NeMo masks its Conformer.
defaults:
  - masked_contrastive
  - _self_

masking: patch
channel_masks: 3
