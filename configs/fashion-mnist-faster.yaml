# Fashion-MNIST. Published accuracy: none.
# Measured: 94.3%, the mean of three seeds, for 0.035 PFLOP. See docs/recipes.md.
data: {source: fashion-mnist}
augment: {preset: none, flip: alternate, erase: 0.25}
model:
  name: fastnet2
  args: {widths: [32, 64, 128], depths: [3, 3, 1], pools: 2, head: flat}
optim:
  name: timm/muon
  lr: 0.05
  momentum: 0.9
  nesterov: true
  eps: 1.0e-4  # some of BatchNorm's first gradients are only rounding, which a smaller one would enlarge
  weight_decay: 0.1
  decay_bias_and_norm: false
  muon_precision: fp32
  args: {ns_steps: 3, ns_coefficients: original, adjust_lr_fn: original, fallback_lr_scale: 0.3}
schedule: {name: linear, warmup_epochs: 0.1}
train: {epochs: 7.5, batch_size: 256, label_smoothing: 0.05}
eval: {every_epochs: 8, tta: true}
