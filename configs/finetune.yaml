defaults:
  - schema/run
  - command
  - model: log_mel  # checkpoint= brings its own
  - task: ctc  # brings its learning rate and its head; the groups below override them
  - recipe: basic  # checkpoint= implies another
  - head: null
  - loader: null
  - optim: null
  - trainer: null
  - experiment: null
  - _self_

hydra:
  help:
    header: |
      w2v finetune checkpoint=RUN|hf:NAME data=PATH [valid=PATH recipe=frozen|full|lora task=ctc|lfmmi ...]
      Train a recogniser; without a checkpoint, on log-mel features. The same command again resumes.
