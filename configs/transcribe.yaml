defaults:
  - schema/settings
  - command
  - _self_

hydra:
  help:
    header: |
      w2v transcribe checkpoint=RUN data=PATH [out=FILE lm=FILE]

      Turn audio into words or subtitles. Where the data has text, print the error rates too.

      For example: w2v transcribe data=demo checkpoint=runs/demo
