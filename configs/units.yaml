defaults:
  - schema/settings
  - command
  - _self_

hydra:
  help:
    header: |
      w2v units data=PATH out=DIR [checkpoint=RUN layer=NAME clusters=N]

      Label each frame by k-means, for HuBERT. The same command again resumes.

      For example: w2v units data=demo out=units
