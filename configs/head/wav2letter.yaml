# @package task.head
# wav2letter's tutorial model.
layers: [[256, 8], [256, 8], [256, 8], [256, 8], [256, 8], [256, 8], [256, 8], [256, 8], [512, 1]]
frame_ms: 20
activation: relu
norm: none
bypass: 0.0
bottleneck: 0
dropout: 0.0
