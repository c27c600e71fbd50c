# BEST-RQ with wav2vec 2.0's spans, which an encoder that was trained on such spans expects.
defaults:
  - best_rq
  - _self_

masking: span
mask_ms: 200.0
mask_share: 0.5
