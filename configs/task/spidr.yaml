# SpidR: each head reads its own block, and the teacher slows down smoothly.
defaults:
  - dinosr
  - _self_

heads_read: same
teacher:
  end_decay: 1.0
  ramp: exponential
  ramp_share: 0.05
  stop_share: null
