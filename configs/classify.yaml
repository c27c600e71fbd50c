defaults:
  - schema/settings
  - command
  - _self_

hydra:
  help:
    header: |
      w2v classify checkpoint=RUN data=PATH [out=FILE.jsonl|FILE.tsv]

      Give each utterance a label, with a classifier from `w2v finetune task=classify` or from
      transformers. Where the data has labels, print the accuracy too.

      For example: w2v classify checkpoint=runs/words data=audio out=answers.jsonl
