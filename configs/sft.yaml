# Supervised fine-tuning of a language model: trainer train sft model.name=... data.source=chats.jsonl
# The optimizer is AdamW, and its rate follows the task and LoRA: see docs/text.md.
data: {modality: text, holdout: 0.05}
task: {kind: language_model}
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
schedule: {name: cosine, warmup_share: 0.05}
train: {epochs: 2, batch_size: 8}
log: {every_steps: 10}
