# @package _global_
# The paper's base model, on the large model's recipe.
defaults:
  - wav2vec_large
  - _self_

model:
  conv_feature_layers: [[512, 10, 5], [512, 8, 4], [512, 4, 2], [512, 4, 2], [512, 4, 2]]
  conv_aggregator_layers:
    [[512, 3, 1], [512, 3, 1], [512, 3, 1], [512, 3, 1], [512, 3, 1], [512, 3, 1], [512, 3, 1],
     [512, 3, 1], [512, 3, 1]]
  skip_connections_agg: false
