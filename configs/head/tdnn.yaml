# @package task.head
# Kaldi's time-delay network, with each utterance's own statistics where it has BatchNorm.
layers: [[256, 5], [256, 3], [256, 3], [256, 3], [256, 3], [256, 3]]
frame_ms: 30
activation: relu
norm: channel
bypass: 0.0
bottleneck: 0
dropout: 0.1
