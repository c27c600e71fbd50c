defaults:
  - schema/run
  - command
  - task: wav2vec
  # The machine decides the default. A model brings its recipe, which the groups below override.
  - model: wav2vec_small
  - loader: null
  - optim: null
  - trainer: null
  - experiment: null
  - _self_

hydra:
  help:
    header: |
      w2v train data=PATH [model=NAME run_dir=DIR]

      Pre-train an encoder on audio without labels. The same command again resumes.
      Without model=, a GPU trains wav2vec_large and a CPU wav2vec_small, as long as suits the corpus.

      For example: w2v train data=demo run_dir=runs/encoder
