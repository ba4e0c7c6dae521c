# trainer train examples/contrastive.yaml
task: {factory: "examples.contrastive:task"}
optim: {name: adamw, lr: 3.0e-3}
train: {epochs: 60, batch_size: 256, micro_batch_size: 64}
eval: {every_epochs: 10}
