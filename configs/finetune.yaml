# A pretrained model on your own images: trainer train finetune data.source=photos/
# Published accuracy: none. Reproduced here on the flower photos: see docs/recipes.md.
augment: {crop_scale: [0.35, 1.0], policy: trivialaugment}
model: {name: timm/resnet18.a1_in1k, pretrained: true}
optim: {name: adamw, lr: 1.0e-2, backbone_lr: 5.0e-4, weight_decay: 0.05, decay_bias_and_norm: false}
schedule: {name: cosine, warmup_epochs: 1}
train: {epochs: 20, batch_size: 16, label_smoothing: 0.1}
