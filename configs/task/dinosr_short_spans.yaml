# DinoSR for a small encoder and a short run: short spans, and whitened codes that restart.
defaults:
  - dinosr
  - _self_

mask_ms: 80.0
mask_share: 0.3
unmasked_weight: 0.5
targets: block
teacher_blocks: 2  # deeper ones hear so much context that their codes are too easy to guess
target_blocks: 2
codebook_size: 128
codebook_decay: 0.95
restart_codes: true
whiten_above: 0.002
teacher:
  ramp_share: 0.5
