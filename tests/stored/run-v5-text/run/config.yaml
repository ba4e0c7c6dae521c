seed: 0
run:
  dir: whole
  accept_changes: false
  checks: true
  retry_seconds: 120.0
  lease_seconds: 30.0
task:
  kind: language_model
  args: {}
  measure: true
data:
  modality: text
  source: chats.jsonl
  test: auto
  exclude: []
  holdout: 0.05
  min_val_classes: 0.5
  split_by: content
  spellings: auto
  screen: true
  stream: false
  archives: auto
  mix_shards: auto
  cache_mb: auto
  max_unreadable: 0.01
  workers: auto
  image_dir: auto
  axes: auto
  dtype: auto
  alpha: auto
  decode: host
  image_size: auto
  channels: auto
  interpolation: auto
  channel_order: rgb
  scale: 1
  mean: auto
  std: auto
  resident_mb: 1024.0
  pack: true
  pack_mb: auto
  decoder: auto
  folders_first: false
augment:
  preset: auto
  fit: crop
  square_crops: false
  vflip: false
  rot90: false
text:
  max_tokens: auto
  train_on: auto
  shortcuts: true
model:
  name: /models/tiny
  pretrained: true
  args: {}
lora:
  rank: 2
  alpha: auto
  dropout: 0.0
  targets: all-linear
dpo:
  beta: 0.1
optim:
  name: adamw
  lr: 0.01
  lr_scaling: linear
  architecture_weight_decay: 0.0
  weight_decay: 0.0
  decay_bias_and_norm: false
  clip_norm: 1.0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  args: {}
schedule:
  name: cosine
  warmup_share: 0.05
  final_lr: 0.0
train:
  steps: 8
  batch_size: 4
  micro_batch_size: 4
  label_smoothing: 0.0
  min_improvement: 0.0
  sampling: shuffle
  repeats: 1
ema:
  every_steps: 1
  warmup: false
distill:
  args: {}
  alpha: 0.5
  temperature: 2.0
  match_classes: true
quantize:
  mode: float
  momentum: 0.1
  calibration_samples: 1024
eval:
  batch_size: auto
  metrics: auto
  tta: false
  whole_weights: auto
backend:
  strategy: auto
  precision: fp32
  exact: false
  threads: auto
  param_dtype: fp32
  reduce_dtype: fp32
  tf32: auto
  processes: auto
  device: auto
  offload_optimizer: false
  offload_params: false
  keep_gathered: false
  whole_modules: []
  activation_checkpointing: false
  zero_options: {}
  sync_batchnorm: false
  batchnorm: portable
  channels_last: auto
  compile: false
  timeout_seconds: 1800.0
  detect_anomaly: false
  deterministic: false
checkpoint:
  every_steps: 3
  every_minutes: 10.0
  keep: 9
  best: auto
  extra_state: true
  best_mode: auto
log:
  every_steps: 10
  report: false
  trackers: []
  wandb:
    mode: auto
    tags: []
    timeout_seconds: 20.0
    images: false
    artifact: false
