# @package _global_
# The large model with the batch that fairseq's recipe has on 16 GPUs. Give data= and valid=.
defaults:
  - override /model: wav2vec_large

trainer:
  batch_seconds: 1500
