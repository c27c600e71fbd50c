defaults:
  - schema/run
  - command
  - task: wav2vec
  - model: wav2vec_tiny  # brings its recipe; the groups below override it
  - loader: null
  - optim: null
  - trainer: null
  - experiment: null
  - _self_

hydra:
  help:
    header: |
      w2v train data=PATH [model=NAME run_dir=DIR ...]
      Pre-train on a folder, a list or `demo`. The same command again resumes.
