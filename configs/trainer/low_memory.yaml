micro_batch_seconds: 20
recompute: true
