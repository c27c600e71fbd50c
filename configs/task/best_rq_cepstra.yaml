# BEST-RQ for a small encoder and little audio: short spans, and small codebooks without pitch.
defaults:
  - best_rq
  - _self_

masking: span
mask_ms: 80.0
mask_share: 0.35
codebooks: 8
codebook_size: 128
bins: 40
cepstra: 10
