defaults:
  - schema/settings
  - command
  - _self_

hydra:
  help:
    header: |
      w2v probe checkpoint=RUN train=LIST [test=LIST layer=NAME]

      Fit a linear classifier on frozen features, beside log-mel and random weights.

      For example: w2v probe checkpoint=runs/encoder train=labels.tsv test=more-labels.tsv
