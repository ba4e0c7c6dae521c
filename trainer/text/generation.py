"""Going on from prompts, by transformers' own `generate`."""

from collections.abc import Sequence
from typing import Any

import torch

from trainer.checkpoint.pretrained import explaining


def generate(model: Any, prompts: Sequence[Sequence[int]], **settings: Any) -> list[list[int]]:
    """Returns the new tokens of each prompt, without the one that ends them. `settings` are those of `generate`."""
    own, longest = model.generation_config, max(map(len, prompts))
    pad, stops = own.pad_token_id or 0, own.eos_token_id or []
    ids = torch.tensor([[pad] * (longest - len(one)) + list(one) for one in prompts], device=model.device)
    mask = torch.tensor([[0] * (longest - len(one)) + [1] * len(one) for one in prompts], device=model.device)
    with explaining("The model cannot generate", "Check its generation_config.json, or set log.report=false."):
        written = model.generate(input_ids=ids, attention_mask=mask, **{"do_sample": False} | settings)
    rows, stops = written[:, longest:].tolist(), stops if isinstance(stops, list) else [stops]
    return [row[: next((at for at, one in enumerate(row) if one in stops), len(row))] for row in rows]
