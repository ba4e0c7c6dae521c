# Direct preference optimization (Rafailov and others, 2023): trainer train dpo model.name=... data.source=pairs.jsonl
data: {modality: text, holdout: 0.05}
task: {kind: preference}
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
schedule: {name: cosine, warmup_share: 0.1}
train: {epochs: 1, batch_size: 8}
log: {every_steps: 10}
