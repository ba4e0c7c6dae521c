# trainer train examples/gan.yaml
task: {factory: "examples.gan:task"}
schedule: {name: constant}
train: {epochs: 60, batch_size: 64}
