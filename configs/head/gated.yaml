# @package task.head
# Gated linear units, as in wav2letter's larger models.
layers: [[128, 7], [128, 7], [128, 7], [128, 7], [128, 7], [128, 7]]
frame_ms: 30
activation: glu
norm: frame
bypass: 1.0
bottleneck: 0
dropout: 0.1
