defaults:
  - schema/run
  - command
  - model: log_mel  # checkpoint= brings its own
  - task: ctc  # brings its recipe and head; the groups below override them
  - head: null
  - loader: null
  - optim: null
  - trainer: null
  - experiment: null
  - _self_

hydra:
  help:
    header: |
      w2v finetune [checkpoint=RUN] task=ctc|lfmmi data=PATH [head=NAME tokens=FILE lexicon=FILE ...]
      Train a recogniser; without a checkpoint, on log-mel features. The same command again resumes.
