data:
- audio/list.tsv
valid: null
weights: null
audio_root: null
min_seconds: null
max_seconds: null
run_dir: runs/conformer
seed: 1
init_from: null
model:
  vq_type: gumbel
  vq_vars: 4
  vq_groups: 2
  vq_dim: 4
  combine_groups: true
  vq_temp:
  - 2.0
  - 0.5
  - 0.999995
  name: conformer
  width: 8
  layers: 1
  heads: 2
  feed_forward: 8
  dropout: 0.0
  dropout_attention: 0.0
  final_dim: 4
  bins: 16
  subsampling: 4
  subsampling_channels: 2
  kernel: 3
task:
  name: masked_contrastive
  masking: patch
  mask_share: 0.35
  span_size: 10
  patch_size: 12
  combine_time_steps: null
  channel_masks: 2
  channel_mask_size: 12
  num_negatives: 20
  temperature: 0.1
  diversity_weight: 0.1
loader:
  crop_seconds: 0.4
  workers: null
  prefetch: 2
  timeout_seconds: 60.0
  max_rejected_share: 0.25
optim:
  name: adam
  lr: 0.01
  schedule: cosine
  warmup_updates: 1
  warmup_init_lr: 0.002
  min_lr: 1.0e-06
  decay_updates: 6
  power: 1.0
  betas:
  - 0.9
  - 0.98
  eps: 1.0e-08
  momentum: 0.9
  weight_decay: 0.01
  clip_norm: 1.0
trainer:
  max_updates: 3
  max_epochs: null
  batch_seconds: 1.5
  micro_batch_seconds: 100.0
  device: cpu
  devices: 1
  precision: auto
  log_every: 1
  validate_every: 1000
  save_every: 1000
  save_every_minutes: 30.0
  keep_checkpoints: 3
  stall_seconds: 600.0
  max_failed_updates: 20
  loss_scale: 4096.0
  patience: 1500
  compile: false
  recompute: false
  half_precision_reduction: false
  profile: false
  ops: auto
