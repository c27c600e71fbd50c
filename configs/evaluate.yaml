defaults:
  - schema/settings
  - command
  - _self_

hydra:
  help:
    header: |
      w2v evaluate checkpoint=RUN data=AUDIO [phones=FILE.ctm words=FILE.ctm out=FILE.json plot=FILE.png]
      Score every layer of an encoder, beside log-mel and random weights, with whatever labels there are.
