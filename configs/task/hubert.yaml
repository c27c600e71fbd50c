# Units from `w2v units`, with HuBERT Base's mask and head.
defaults:
  - /schema/task_hubert@_here_
