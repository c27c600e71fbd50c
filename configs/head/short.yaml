# @package task.head
# For a deep encoder, whose frames know their context: it sees a quarter of a second. A head that
# sees more learns its few sentences by heart.
layers: [[160, 1], [160, 5], [160, 5], [160, 5]]
frame_ms: 20
activation: glu
norm: frame
bypass: 1.0
bottleneck: 0
dropout: 0.2
