defaults:
  - train
  - _self_

hydra:
  help:
    header: |
      w2v check data=PATH [model=NAME decode=true out=FILE ...]
      Audit a corpus and print the plan that `w2v train` would follow with the same settings.
      With task=ctc|lfmmi, tokens= or lexicon=, that of `w2v finetune`.
