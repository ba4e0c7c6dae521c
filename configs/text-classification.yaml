# Classes, tags or values of texts: trainer train text-classification data.source=tickets.csv
data: {modality: text}
task: {kind: labels}
model: {name: distilbert/distilbert-base-uncased}
optim: {weight_decay: 0.01}
schedule: {name: linear, warmup_share: 0.1}
train: {epochs: 3, batch_size: 16}
