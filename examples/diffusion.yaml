# trainer train examples/diffusion.yaml
task: {factory: "examples.diffusion:task"}
optim: {name: adamw, lr: 3.0e-3}
ema: {decay: 0.99}
train: {epochs: 100, batch_size: 64}
eval: {every_epochs: 20}
