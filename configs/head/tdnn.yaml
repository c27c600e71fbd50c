# @package task.head
# Kaldi's time-delay network, with a norm of each frame where it has BatchNorm.
layers: [[256, 5], [256, 3], [256, 3], [256, 3], [256, 3], [256, 3]]
frame_ms: 30
activation: relu
norm: true
bypass: 0.0
bottleneck: 0
dropout: 0.1
