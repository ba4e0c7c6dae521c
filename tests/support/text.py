"""Tiny checkpoints with a tokenizer of their own, and rows of text for them."""

import json
import random
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

TEMPLATE = (
    "{% for turn in messages %}<|turn|>{{ turn.role }}\n{{ turn.content }}"
    "{% for call in turn.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|done|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
WORDS = ["red", "green", "blue", "cat", "dog", "bird", "one", "two", "three", "runs", "sits", "sings", "over", "under"]
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}


def words(draws, least=1, most=9):
    return " ".join(draws.choices(WORDS, k=draws.randint(least, most)))


def tokenizer(template=TEMPLATE, specials=("<|turn|>", "<|done|>"), eos="<|done|>", wraps=None, **more):
    """Its pad token is its end token. `wraps` is what its post-processor makes of a text and of a pair."""
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    settings = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    trainer = trainers.BpeTrainer(vocab_size=340 + len(specials), special_tokens=list(specials), **settings)
    inner.train_from_iterator([words(random.Random(0), 500, 500), "user assistant system\n\n"], trainer)
    if wraps:
        inner.post_processor = processors.TemplateProcessing(
            *wraps, [(one, inner.token_to_id(one)) for one in specials]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token=eos, chat_template=template, **{"pad_token": eos} | more
    )


def checkpoint(folder, kind="Llama", head="ForCausalLM", words=None, dtype=torch.float32, **settings):
    words = words or tokenizer()
    ids = {"eos_token_id": words.eos_token_id, "pad_token_id": words.pad_token_id, "bos_token_id": None}
    sizes = SIZES | {"vocab_size": len(words), "max_position_embeddings": 128, "initializer_range": 0.1}
    sizes |= {"num_key_value_heads": 1, "head_dim": 8} if kind not in ("GPT2", "Bert", "Mamba") else {}
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**sizes | ids | settings)
    getattr(transformers, kind + head)(config).to(dtype).save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


def encoder(folder, **settings):
    wraps = "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"
    own = tokenizer(None, ("[PAD]", "[CLS]", "[SEP]"), "[SEP]", wraps, pad_token="[PAD]")
    return checkpoint(folder, "Bert", "ForMaskedLM", own, **settings)


def conversations(count, seed=0, most_turns=2):
    """Each opens with a prompt of its own."""
    draws = random.Random(seed)
    rows = []
    for number in range(count):
        turns = [
            {"role": role, "content": words(draws)} for role in ("user", "assistant") * draws.randint(1, most_turns)
        ]
        turns[0]["content"] += f" {seed}.{number}"
        rows.append({"messages": turns})
    return rows


def pairs(count, seed=0):
    draws = random.Random(seed)
    return [
        {
            "prompt": row["messages"][:-1],
            "chosen": [{"role": "assistant", "content": f"red {words(draws)}"}],
            "rejected": [{"role": "assistant", "content": f"blue {words(draws)}"}],
        }
        for row in conversations(count, seed)
    ]


def labelled(count, seed=0):
    """A text's class is the colour in it."""
    draws = random.Random(seed)
    colours = [WORDS[number % 3] for number in range(count)]
    others = (" ".join(draws.choices(WORDS[3:], k=draws.randint(2, 6))) for _ in colours)
    return [
        {"text": f"{one} {text} {seed}.{at}", "label": one}
        for at, (one, text) in enumerate(zip(colours, others, strict=True))
    ]


def write_rows(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def by_hand(words, turns, first=0):
    """Tokens and labels by TEMPLATE, piece by piece. The assistant's turns train from the one at `first` on."""
    ids, labels = [], []
    for at, turn in enumerate(turns):
        trains = turn["role"] == "assistant" and at >= first
        for text, counts in (
            (f"<|turn|>{turn['role']}\n", False),
            (f"{turn['content']}<|done|>", trains),
            ("\n", False),
        ):
            ids += (own := words.encode(text))
            labels += own if counts else [-100] * len(own)
    return torch.tensor(ids), torch.tensor(labels)
