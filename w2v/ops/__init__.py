"""Tensor kernels, each fast one beside its plain reference.

Shapes: B utterances, T frames, C channels, S prediction steps, N negatives.
Activations are [B, T, C] throughout.
"""
