# @package _global_
# SpidR: DinoSR's encoder and recipe, with a head on each of the last eight blocks.
defaults:
  - dinosr_base
  - _self_
  - override /task: spidr
