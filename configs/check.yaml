defaults:
  - train
  - _self_

hydra:
  help:
    header: |
      w2v check data=PATH [model=NAME valid=PATH]

      Audit a corpus, and print the plan that `w2v train` would follow with the same settings.
      With checkpoint=, task=ctc, normalise=, tokens= or lexicon=, print that of `w2v finetune`.

      For example: w2v check data=demo
