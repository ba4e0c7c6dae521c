"""Which shortcuts a model may take. Each is compared with the model's own forward pass before it is used."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer.data import Batch
from trainer.errors import is_out_of_memory
from trainer.models.calling import frozen_precision
from trainer.models.hugging_face import unwrapped
from trainer.models.probe import Trial
from trainer.tasks.named_metrics import IGNORED
from trainer.text.head import can_fuse
from trainer.text.packing import arranged
from trainer.text.scoring import Scoring, Shortcuts

_ROWS = ([5, 9, 2, 7, 3, 8], [5, 9, 2, 4, 6], [1, 6, 3, 3], [5, 9, 8, 1, 9, 4, 5])  # three begin alike
_MOST_ROUNDING = 2e-5
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}


def proven_shortcuts(model: nn.Module, draws: bool) -> tuple[Shortcuts, list[str]]:
    """Also returns a sentence for each that is not taken. `draws` says that the model has dropout in training."""
    if frozen_precision(model) != "fp32":
        return Shortcuts(), [
            "Rows are padded and all are scored, because a shortcut cannot be checked in half precision."
        ]
    inner, expected, notes = unwrapped(model), _scores(model, Shortcuts()), []
    config = inner.config.get_text_config()

    def agrees(shortcuts: Shortcuts) -> bool:
        try:
            return torch.allclose(_scores(model, shortcuts), expected, _MOST_ROUNDING, _MOST_ROUNDING)
        except Exception as error:  # a model that does not follow transformers' interfaces fails in its own way
            if is_out_of_memory(error):
                raise
            return False

    fuses = can_fuse(inner) and agrees(Shortcuts(fuses_head=True))
    if not fuses:
        notes.append("The head scores every token, because this model's own scores differ from a plain layer's.")
    # Short rows would not show a state that is carried along the sequence, or attention in chunks.
    is_plain = _PLAIN_LAYERS.issuperset(getattr(config, "layer_types", None) or ()) and not getattr(
        inner, "_is_stateful", False
    )
    is_plain &= not getattr(config, "attention_chunk_size", None) and getattr(
        inner, "_supports_attention_backend", False
    )
    if draws:
        notes.append("Rows are padded, because dropout must draw the same for a row on any layout.")
    elif not (is_plain and agrees(Shortcuts(True, fuses))):
        notes.append("Rows are padded, because this model would not compute the same if they were packed.")
    else:
        return Shortcuts(True, fuses), notes
    return Shortcuts(False, fuses), notes


def has_dropout(model: nn.Module, of_the_adapter_alone: bool) -> bool:
    rates: list[Any] = [
        one.p
        for name, one in model.named_modules()
        if isinstance(one, nn.Dropout) and ("lora_dropout" in name or not of_the_adapter_alone)
    ]
    entries = {} if of_the_adapter_alone else unwrapped(model).config.get_text_config().to_dict()
    rates += [
        value
        for name, value in entries.items()
        if isinstance(value, float)
        and ("drop" in name or "jitter" in name)
        and not name.startswith(("summary", "classifier"))
    ]
    return any(rates)


def _scores(model: nn.Module, shortcuts: Shortcuts) -> Tensor:
    """Returns the log-probability of each token of a few made-up rows."""
    ids = nn.utils.rnn.pad_sequence(list(map(torch.tensor, _ROWS)), batch_first=True)
    batch = Batch({"input_ids": ids, "attention_mask": (ids > 0).long()}, ids.masked_fill(ids == 0, IGNORED))
    inputs, scoring = arranged(batch, shortcuts.packs, multiple=8, least_shared=1), Scoring(model, False, shortcuts)
    try:
        return Trial(scoring, inputs | {"counts": [1] * len(inputs["labels"])}).run()["scores"]
    finally:
        scoring.give_back()
