# DinoSR for a small convnet and a short run: short spans, a warp, and whitened codes that restart.
defaults:
  - dinosr
  - _self_

mask_ms: 80.0
mask_share: 0.3
unmasked_weight: 0.5
targets: block
teacher_blocks: 1  # deeper ones hear so much context that their codes are too easy to guess
target_blocks: 1
frequency_warp: 0.15  # or the student could copy its teacher wherever no frame is hidden
codebook_size: 256
codebook_decay: 0.97
restart_codes: true
whiten_above: 0.002
teacher:
  ramp_share: 0.3
