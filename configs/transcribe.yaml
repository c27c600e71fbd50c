defaults:
  - schema/settings
  - command
  - _self_

hydra:
  help:
    header: |
      w2v transcribe checkpoint=RUN data=PATH [out=FILE.txt|.srt|... lexicon=FILE lm=FILE]
      Turn audio into words. Where the data has text, print the error rates too.
