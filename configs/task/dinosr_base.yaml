# DinoSR's LayerDrop.
defaults:
  - dinosr
  - _self_

layerdrop: 0.05
