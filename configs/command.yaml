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
  help:
    footer: |-
      Set any of these as key=value. `--cfg job` prints the result, `--multirun` sweeps key=a,b,
      `--config-dir DIR` adds your own groups, and `--hydra-help` has the rest.
    template: |
      ${hydra.help.header}
      == Settings ==
      $CONFIG
      ${hydra.help.footer}
