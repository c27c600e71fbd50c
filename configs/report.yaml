defaults:
  - schema/settings
  - command
  - _self_

hydra:
  help:
    header: |
      w2v report run_dir=DIR [out=FILE]

      Write one HTML page about a run. run_dir=[A,B] compares several.

      For example: w2v report run_dir=runs/encoder
