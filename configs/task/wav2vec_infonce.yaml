defaults:
  - wav2vec
  - _self_

loss: infonce
