defaults:
  - schema/settings
  - command
  - _self_

hydra:
  help:
    header: |
      w2v probe checkpoint=RUN train=LIST [test=LIST alignments=CTM layer=c|all]
      Fit a linear classifier on frozen features, beside log-mel and random weights.
