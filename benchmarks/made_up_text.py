"""A Llama with random weights and conversations of random words, for the benchmarks that need no network."""

import json
import math
import random
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from trainer.checkpoint.tensor_files import write_file
from trainer.models.placeholders import deferred, deferring_new_parameters, settle

_WORDS = 500
_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }} {{ turn.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def write_model(folder: Path, width: int, layers: int, vocabulary: int) -> Path:
    """It is stored in bf16, and is never in memory whole."""
    names = ["<end>", "<unknown>", "user", "assistant", *(f"w{number}" for number in range(_WORDS))]
    words = Tokenizer(models.WordLevel({name: number for number, name in enumerate(names)}, "<unknown>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", pad_token="<end>", chat_template=_TEMPLATE
    ).save_pretrained(folder)
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": max(1, width // 256)}
    sizes = {
        "hidden_size": width,
        "intermediate_size": width * 11 // 4,
        "num_hidden_layers": layers,
        "vocab_size": vocabulary,
    }
    config = transformers.LlamaConfig(
        **heads, **sizes, eos_token_id=0, architectures=["LlamaForCausalLM"], dtype="bfloat16"
    )
    torch.manual_seed(0)
    with deferring_new_parameters():
        model = transformers.LlamaForCausalLM(config)
    tensors = {name: deferred(one).bfloat16() for name, one in settle(model).named_parameters()}
    write_file(folder / "model.safetensors", tensors, {"format": "pt"})
    config.save_pretrained(folder)
    return folder


def write_chats(path: Path, rows: int, words: int) -> Path:
    """A turn has about so many words, and their numbers spread as those of real conversations do."""
    draws = random.Random(0)

    def turn(role: str) -> dict[str, str]:
        length = math.ceil(words * draws.lognormvariate(0, 0.5))
        return {"role": role, "content": " ".join(f"w{draws.randrange(_WORDS)}" for _ in range(length))}

    if not path.exists():
        path.write_text(
            "".join(json.dumps({"messages": [turn("user"), turn("assistant")]}) + "\n" for _ in range(rows))
        )
    return path
