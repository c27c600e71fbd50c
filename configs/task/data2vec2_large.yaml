# data2vec 2.0 Large's masks, targets, decoder and teacher.
defaults:
  - data2vec2
  - _self_

masks: 12
mask_share: 0.55
overlap_share: 0.1
target_blocks: 16
decoder_width: 768
teacher:
  decay: 0.9997
  end_decay: 1.0
  ramp_share: 0.5
