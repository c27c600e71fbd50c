# HuBERT for a small encoder: short spans, and every frame is scored.
defaults:
  - hubert
  - _self_

mask_ms: 80.0
mask_share: 0.3
unmasked_weight: 0.5
final_dim: 128
