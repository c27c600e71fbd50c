defaults:
  - schema/settings
  - command
  - _self_

hydra:
  help:
    header: |
      w2v extract checkpoint=RUN data=PATH out=DIR [layer=NAME]

      Write a layer's features. The same command again resumes.

      For example: w2v extract checkpoint=runs/encoder data=demo out=features
