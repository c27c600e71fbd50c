# Several masked copies regress a teacher's frames. The settings are Base's, without LayerDrop.
defaults:
  - /schema/task_data2vec2@_here_
