# HuBERT Large's wider head.
defaults:
  - hubert
  - _self_

final_dim: 768
