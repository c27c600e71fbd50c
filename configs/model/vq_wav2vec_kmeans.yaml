# @package _global_
defaults:
  - vq_wav2vec_gumbel
  - _self_

model:
  vq_type: kmeans
task:
  quantizer_weight: 1.0
