defaults:
  - schema/settings
  - command
  - _self_

hydra:
  help:
    header: |
      w2v extract checkpoint=RUN data=PATH out=DIR [format=npy|h5|kaldi layer=c|[A,B]|all pool=mean]
      Write a layer's features. The same command again resumes.
