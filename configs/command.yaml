# What every command shares. w2v keeps its own logs, so Hydra writes no folder and no log.
defaults:
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  run:
    dir: .
  output_subdir: null
  job:
    name: w2v
    chdir: false
