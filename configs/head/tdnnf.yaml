# @package task.head
# Its factorised form. The convolutions are narrow, and kept semi-orthogonal.
layers: [[384, 5], [384, 3], [384, 3], [384, 3], [384, 3], [384, 3], [384, 3], [384, 3]]
frame_ms: 30
activation: relu
norm: true
bypass: 0.66
bottleneck: 96
dropout: 0.1
