# A teacher's frames, clustered as it learns. The settings are DinoSR's, without LayerDrop.
defaults:
  - /schema/task_dinosr@_here_
