# A pretrained model on your own images, for any length: trainer train finetune data.source=photos/
# Published accuracy: none. Measured here on six sets: see benchmarks/README.md.
augment: {crop_scale: [0.6, 1.0], policy: trivialaugment, policy_share: auto}
model: {name: timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k, pretrained: true, head_scale: 1.0e-3}
optim: {name: adamw, lr: 3.0e-3, backbone_lr: auto, weight_decay: 0.05, decay_bias_and_norm: false}
schedule: {name: cosine, warmup_share: 0.2}
train: {epochs: 20, batch_size: auto, label_smoothing: 0.1}
