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
      w2v finetune data=PATH [checkpoint=RUN|hf:NAME valid=PATH recipe=NAME task=NAME]

      Train on labelled speech, from the encoder in checkpoint= or else on log-mel features.
      The same command again resumes. The recipe says what learns, and follows from the checkpoint:
      usually frozen for an encoder, and full for an imported recogniser.

      For example: w2v finetune data=demo checkpoint=runs/encoder run_dir=runs/demo
