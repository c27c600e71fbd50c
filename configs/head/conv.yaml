# @package task.head
# Layers are [channels, kernel]. Each frame sees about half a second.
layers: [[192, 5], [192, 5], [192, 5], [192, 5], [192, 5], [192, 5]]
frame_ms: 20
activation: relu
norm: true
bypass: 1.0
bottleneck: 0
dropout: 0.1
