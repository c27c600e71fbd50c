defaults:
  - schema/settings
  - command
  - _self_

hydra:
  help:
    header: |
      w2v evaluate checkpoint=RUN data=AUDIO [phones=FILE.ctm words=FILE.ctm]

      Score every layer of an encoder beside log-mel and random weights, with the labels that you have.

      For example: w2v evaluate checkpoint=runs/encoder data=demo minutes=2
