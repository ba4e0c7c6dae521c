seed: 0
run:
  dir: run
  accept_changes: false
  retry_seconds: 120.0
  lease_seconds: 30.0
task:
  kind: auto
  args: {}
data:
  source: uci-digits
  test: auto
  holdout: 0.2
  image_dir: auto
  axes: auto
  dtype: auto
  alpha: auto
  screen: true
  stream: false
  mix_shards: auto
  decode: host
  cache_mb: auto
  max_unreadable: 0.01
  image_size: 8
  channels: 1
  interpolation: auto
  channel_order: rgb
  scale: 1
  mean:
  - 0.3065
  std:
  - 0.3767
  workers: auto
  resident_mb: 1024.0
  pack: true
  pack_mb: auto
  compat: false
augment:
  preset: none
  flip: false
  pad: 1
  fit: crop
  vflip: false
  rot90: false
model:
  name: convnet
  pretrained: false
  args:
    widths:
    - 4
    - 8
optim:
  name: sgd
  lr: 0.05
  lr_scaling: linear
  architecture_weight_decay: 0.0
  weight_decay: 0.0005
  decay_bias_and_norm: false
  momentum: 0.9
  nesterov: false
  args: {}
schedule:
  name: cosine
  warmup_epochs: 1.0
  final_lr: 0.0
train:
  steps: 8
  batch_size: 32
  micro_batch_size: 16
  label_smoothing: 0.1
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
  activation_checkpointing: false
  zero_options: {}
  sync_batchnorm: false
  channels_last: auto
  compile: false
  timeout_seconds: 1800.0
  detect_anomaly: false
  deterministic: false
checkpoint:
  every_minutes: 10.0
  keep: 3
  best: auto
  best_mode: auto
log:
  every_steps: 20
  report: false
  trackers: []
  wandb:
    mode: auto
    tags: []
    timeout_seconds: 20.0
    artifact: false
