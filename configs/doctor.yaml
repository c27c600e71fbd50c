defaults:
  - train
  - _self_

data: demo

hydra:
  help:
    header: |
      w2v doctor [model=NAME data=PATH trainer.devices=N out=FILE.json ...]
      Check the driver, devices, ranks and fast ops, then time a few updates of the run that
      `w2v train` would make with the same settings.
