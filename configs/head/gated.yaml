# @package task.head
# Gated linear units, as in wav2letter's larger models.
layers: [[160, 5], [160, 5], [160, 5], [160, 5], [160, 5], [160, 5]]
frame_ms: 20
activation: glu
norm: true
bypass: 1.0
bottleneck: 0
dropout: 0.1
