defaults:
  - train
  - _self_

data: demo

hydra:
  help:
    header: |
      w2v doctor [data=PATH model=NAME trainer.devices=N]

      Check the driver, the devices and the fast kernels. Then time a few updates of the run that
      `w2v train` would make with the same settings.

      For example: w2v doctor
