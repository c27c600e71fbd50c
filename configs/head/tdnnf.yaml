# @package task.head
# The factorised TDNN: its convolutions are narrow, and kept semi-orthogonal. Kaldi's bypass of 0.66
# needs its BatchNorm. With a norm of each frame, it lets a flat start fade to a constant output.
layers: [[320, 5], [320, 3], [320, 3], [320, 3], [320, 3], [320, 3]]
frame_ms: 30
activation: relu
norm: frame
bypass: 1.0
bottleneck: 80
dropout: 0.1
