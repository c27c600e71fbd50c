audio_root: null
encoding: null
list_format: auto
columns:
  path: null
  id: null
  text: null
  label: null
  speaker: null
  start: null
  end: null
  duration: null
  channel: null
  ignore: null
tier: null
time_unit: auto
first_channel: null
list_settings_for: null
allow_urls: false
split: auto
data:
- audio/list.tsv
valid: null
valid_share: 0.1
allow_overlap: false
weights: null
temperature: null
min_seconds: null
max_seconds: null
seed: 1
loader:
  crop_seconds: 15.625
  workers: null
  prefetch: null
  timeout_seconds: 60.0
  max_rejected_share: 0.25
augment:
  noise: null
  noise_prob: 0.5
  noise_snr:
  - 0.0
  - 20.0
  rooms: null
  room_prob: 0.3
  speaker_prob: 0.0
  speaker_snr:
  - -5.0
  - 5.0
  speeds: []
plugins: []
overwrite: false
run_dir: runs/ctc
init_from: runs/wav2vec2
tracker: null
model:
  vq_type: gumbel
  vq_vars: 4
  vq_groups: 2
  vq_dim: 4
  combine_groups: false
  vq_temp:
  - 2.0
  - 0.5
  - 0.9995
  name: wav2vec2
  width: 8
  layers: 1
  heads: 2
  feed_forward: 8
  dropout: 0.0
  dropout_attention: 0.0
  final_dim: 4
  normalize: true
  normalize_epsilon: 1.0e-07
  conv_feature_layers:
  - - 4
    - 10
    - 5
  - - 4
    - 8
    - 4
  - - 4
    - 4
    - 2
  - - 4
    - 4
    - 2
  - - 8
    - 4
    - 2
  conv_norm: group
  conv_bias: false
  conv_gradient: 1.0
  position_kernel: 4
  position_groups: 2
  norm_first: true
  dropout_inputs: 0.0
  dropout_activation: 0.0
  adapter_width: null
task:
  layer: block.0+c
  log_mel: false
  standardise: false
  standardise_channels: true
  head:
    layers:
    - - 8
      - 3
    - - 8
      - 3
    frame_ms: 30.0
    activation: relu
    norm: frame
    bypass: 1.0
    bottleneck: 0
    dropout: 0.1
  recipe: frozen
  scale_to_labels: true
  keep_head: true
  features: null
  unfreeze_after: 2
  freeze_convolutions: false
  lora_rank: 0
  encoder_lr_ratio: 0.1
  head_lr_ratio: 1.0
  cache: true
  longest_seconds: 40.0
  time_mask_share: 0.15
  time_mask_ms: 50.0
  channel_mask_share: 0.2
  channel_mask_size: 4
  mask_prob: 0.0
  mask_length: 10
  mask_channel_prob: 0.0
  mask_channel_length: 64
  layerdrop: 0.0
  lexicon: null
  normalise: null
  encoding: null
  unlabelled: null
  lm: null
  min_confidence: null
  name: ctc
  tokens: null
  word_separator: '|'
  surround: ''
  final_separator: false
  replabel: 0
  onorm: target
  sqnorm: false
  consistency: 0.0
optim:
  name: adam
  lr: 0.01
  schedule: cosine
  warmup_updates: 1
  warmup_init_lr: 0.002
  min_lr: 1.0e-06
  final_share: 0.05
  decay_updates: 6
  power: 1.0
  betas:
  - 0.9
  - 0.98
  eps: 1.0e-08
  momentum: 0.9
  weight_decay: 0.05
  clip_norm: 5.0
  head_updates: 0
  encoder_ratio: 1.0
trainer:
  max_updates: 3
  max_epochs: null
  batch_seconds: 1.5
  paper_hours: null
  micro_batch_seconds: null
  cpu_micro_batch_seconds: 100.0
  device: cpu
  devices: 1
  precision: fast
  log_every: 1
  validate_every: 1
  early_stop: 8
  average_best: 5
  best_by: null
  save_every: 250
  save_every_minutes: 30.0
  keep_checkpoints: 3
  keep_every: null
  share_frozen: true
  stall_seconds: 600.0
  max_failed_updates: 20
  loss_scale: 4096.0
  patience: 600
  compile: false
  recompute: false
  half_precision_reduction: false
  overlap_reduction: true
  profile: false
  ops: auto
  plain_ops: []
probe:
  audio_root: null
  encoding: null
  list_format: auto
  columns:
    path: null
    id: null
    text: null
    label: null
    speaker: null
    start: null
    end: null
    duration: null
    channel: null
    ignore: null
  tier: null
  time_unit: auto
  first_channel: null
  list_settings_for: null
  allow_urls: false
  split: auto
  train: null
  test: null
  alignments: null
  layer: c
  spans: 4
  max_frames: 100000
evaluate:
  audio_root: null
  encoding: null
  list_format: auto
  columns:
    path: null
    id: null
    text: null
    label: null
    speaker: null
    start: null
    end: null
    duration: null
    channel: null
    ignore: null
  tier: null
  time_unit: auto
  first_channel: null
  list_settings_for: null
  allow_urls: false
  split: auto
  data: null
  phones: null
  words: null
  layer: all
  minutes: 30.0
  silences:
  - sil
  - sp
  - spn
  - nsn
  - pau
  - epi
  - h#
  - <eps>
