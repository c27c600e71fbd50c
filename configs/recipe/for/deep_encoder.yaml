# @package _global_
# Added to recipe=frozen for 12 blocks or more. Such an encoder's frames say much about their
# neighbours, so the head can bear heavy masks.
task:
  time_mask_share: 0.26
  time_mask_ms: 40.0
  channel_mask_share: 0.35
  consistency: 1.0  # for CTC
optim:
  lr: 0.003
