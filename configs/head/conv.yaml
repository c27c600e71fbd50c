# @package task.head
# Layers are [channels, kernel]. A frame sees a second: with less, a word's first letter is a guess.
layers: [[160, 7], [160, 7], [160, 7], [160, 7], [160, 7], [160, 7]]
frame_ms: 30
activation: relu
norm: frame
bypass: 1.0
bottleneck: 0
dropout: 0.1
