# CIFAR-10 within 0.3 PFLOP. Published: 94%, by airbench.
# Measured only on a JPEG copy, which costs accuracy: 91.2%, the mean of three seeds, for 0.292 PFLOP.
# See docs/recipes.md.
data:
  source: cifar10
  channels: 3
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2470, 0.2435, 0.2616]
augment: {preset: cifar, flip: alternate, pad: 2, pad_mode: reflect, color_jitter: 0.15}
model:
  name: fastnet2
  args: {widths: [48, 128, 192], activation: gelu}
optim:
  name: timm/muon
  lr: 0.05
  momentum: 0.8
  nesterov: true
  eps: 1.0e-4  # some of BatchNorm's first gradients are only rounding, which a smaller one would enlarge
  weight_decay: 0.08
  decay_bias_and_norm: false
  muon_precision: fp32
  args: {ns_steps: 3, ns_coefficients: original, adjust_lr_fn: original, fallback_lr_scale: 0.3}
schedule: {name: linear, warmup_epochs: 0.1}
train: {epochs: 16.75, batch_size: 256, label_smoothing: 0.2}
eval: {every_epochs: 17, tta: shift}
