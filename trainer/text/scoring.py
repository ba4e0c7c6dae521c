"""The module that a backend holds for a language model. One call of it is all that a micro-batch computes."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.models.hugging_face import is_peft, unwrapped
from trainer.models.stepping import Stepping
from trainer.tasks.named_metrics import IGNORED
from trainer.text.generation import generate


class Scoring(Stepping):
    """Gives the log-probability of each row's trained tokens, by the model and for preferences by its reference."""

    def __init__(self, model: nn.Module, compares: bool) -> None:
        super().__init__(model, {})
        self.compares = compares
        # Without its adapter, a model is its own reference.
        self.reference = deepcopy(model).requires_grad_(False).eval() if compares and not is_peft(model) else None

    def train(self, mode: bool = True) -> Self:
        """Dropout would set a model apart from its reference before it has learnt anything. An adapter's does not."""
        super().train(mode and not self.compares)
        self.training = mode
        for name, module in self._orig_mod.named_modules() if self.compares else ():
            module.training = mode and ".lora_dropout" in name
        return self

    def forward(self, labels: Tensor | None = None, **inputs: Any) -> Any:  # type: ignore[override]
        model = unwrapped(self._orig_mod)
        if labels is None:
            return generate(model, **inputs)
        found = {}
        if self.compares:
            with torch.no_grad(), self._as_reference() as reference:
                found["reference"] = _scores(reference, inputs, labels)["scores"]
            torch.clear_autocast_cache()  # or the next pass would find weights that were cast without their gradient
        return found | _scores(model, inputs, labels)

    @contextmanager
    def _as_reference(self) -> Iterator[nn.Module]:
        if self.reference is not None:
            yield self.reference
            return
        from peft.helpers import rescale_adapter_scale

        # peft's disable_adapter would freeze the adapter, and skip layers whose weights ZeRO and FSDP gather in order.
        with rescale_adapter_scale(self._orig_mod, 0):
            yield unwrapped(self._orig_mod)


def _scores(model: nn.Module, inputs: dict[str, Tensor], labels: Tensor) -> dict[str, Tensor]:
    logits = model(**inputs, use_cache=False).logits
    following = functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
    losses = functional.cross_entropy(logits.flatten(0, 1).float(), following.flatten(), reduction="none")
    return {"scores": -losses.view_as(following).sum(1), "right": logits.detach().argmax(2) == following}
