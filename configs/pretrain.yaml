# A language model on plain text: trainer train pretrain model.name=... data.source=books/
# It goes on from the checkpoint's weights. With model.pretrained=false it starts from its config alone.
data: {modality: text, holdout: 0.05}
task: {kind: language_model}
text: {train_on: all}
model: {name: HuggingFaceTB/SmolLM2-135M}
optim: {weight_decay: 0.1}
schedule: {name: cosine, warmup_share: 0.05}
train: {epochs: 1, batch_size: 16}
log: {every_steps: 10}
