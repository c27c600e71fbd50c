# data2vec 2.0 Base's LayerDrop.
defaults:
  - data2vec2
  - _self_

layerdrop: 0.05
