defaults:
  - schema/settings
  - command
  - _self_

hydra:
  help:
    header: |
      w2v prepare data=PATH out=DIR [vad=true]

      Convert a corpus to WebDataset shards of 16 kHz FLAC. The same command again resumes.

      For example: w2v prepare data=demo out=prepared
