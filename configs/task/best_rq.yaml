# Random-projection targets, as SpeechBrain sets them.
defaults:
  - /schema/task_best_rq@_here_
