# @package _global_
# Added to recipe=full and its relatives for a trained Transformer. As in wav2vec 2.0's paper,
# only the feed-forward layers have dropout.
model:
  dropout: 0.0
  dropout_attention: 0.0
  dropout_inputs: 0.0
  dropout_activation: 0.1
