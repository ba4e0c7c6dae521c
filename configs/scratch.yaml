# Your own images, with no pretrained weights: trainer train scratch data.source=photos/
# Measured: 86.5% on Imagenette at 128 px (0.018 PFLOP), 85.8% on a JPEG copy of CIFAR-10 (0.063), and 94.1% on
# Fashion-MNIST (0.057). See docs/recipes.md.
augment: {preset: light}
model: {name: fastnet2, pretrained: false}
optim:
  name: timm/muon
  lr: 0.035
  lr_batch_size: 64
  lr_scaling: sqrt
  momentum: 0.8
  nesterov: true
  eps: 1.0e-4  # some of BatchNorm's first gradients are only rounding, which a smaller one would enlarge
  weight_decay: 0.05
  decay_bias_and_norm: false
  muon_precision: fp32
  args: {ns_steps: 3, ns_coefficients: original, adjust_lr_fn: original, fallback_lr_scale: 0.3}
schedule: {name: linear, warmup_epochs: 0.1}
train: {epochs: 10, batch_size: auto, label_smoothing: 0.1}
