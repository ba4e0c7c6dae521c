"""The module that a backend holds for a language model. One call of it is all that a micro-batch computes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.models.cheap_activations import remaking_cheap_activations
from trainer.models.hugging_face import is_peft, unwrapped
from trainer.models.placeholders import copy_deferred
from trainer.models.stepping import Stepping
from trainer.text.attention import implementation, within
from trainer.text.generation import generate
from trainer.text.head import fused_head
from trainer.text.packing import row_sums


class Shortcuts(NamedTuple):
    """Without either, a pass is the model's own on padded rows."""

    packs: bool = False
    fuses_head: bool = False


class Scoring(Stepping):
    """Gives the log-probability of each row's trained tokens, by the model and for preferences by its reference."""

    def __init__(self, model: nn.Module, compares: bool, shortcuts: Shortcuts) -> None:
        super().__init__(model, {})
        self.compares, self.shortcuts = compares, shortcuts
        self._own_attention = unwrapped(model).config._attn_implementation
        # Without its adapter, a model is its own reference.
        self.reference = copy_deferred(model).requires_grad_(False).eval() if compares and not is_peft(model) else None

    def train(self, mode: bool = True) -> Self:
        """Dropout would set a model apart from its reference before it has learnt anything. An adapter's does not."""
        super().train(mode and not self.compares)
        self.training = mode
        for name, module in self._orig_mod.named_modules() if self.compares else ():
            module.training = mode and ".lora_dropout" in name
        return self

    def give_back(self) -> None:
        """Gives the model its own attention again. A pass cannot, as its layers may run again in the backward pass."""
        unwrapped(self._orig_mod).config._attn_implementation = self._own_attention

    def forward(self, with_reference: bool = True, **inputs: Any) -> Any:  # type: ignore[override]
        model = unwrapped(self._orig_mod)
        if "prompts" in inputs:
            self.give_back()
            return generate(model, **inputs)
        found = {}
        with ExitStack() as stack:
            if is_peft(self._orig_mod) and torch.is_autocast_enabled(inputs["labels"].device.type):
                from peft.helpers import disable_input_dtype_casting

                stack.enter_context(disable_input_dtype_casting(model))  # to fp32, from which autocast would cast back
            if self.compares and with_reference:
                with torch.no_grad(), self._as_reference() as reference:
                    found["reference"] = self._scores(reference, **inputs)["scores"]
                torch.clear_autocast_cache()  # or the next pass would find weights that were cast without a gradient
            return found | self._scores(model, **inputs)

    @contextmanager
    def _as_reference(self) -> Iterator[nn.Module]:
        if self.reference is not None:
            yield self.reference
            return
        from peft.helpers import rescale_adapter_scale

        # peft's disable_adapter would freeze the adapter, and skip layers whose weights ZeRO and FSDP gather in order.
        with rescale_adapter_scale(self._orig_mod, 0), ExitStack() as stack:
            stack.callback(self.train, self.training)
            self.eval()  # the adapter's dropout must draw the same later, whether or not this pass is made
            yield unwrapped(self._orig_mod)

    def _scores(
        self,
        model: Any,
        places: Tensor,
        labels: Tensor,
        counts: list[int],
        documents: Sequence[Any] = (),
        **inputs: Tensor,
    ) -> dict[str, Tensor]:
        with ExitStack() as stack:
            if documents:
                model.config._attn_implementation = implementation()
                stack.enter_context(within(documents))
            if self.shortcuts.fuses_head:
                stack.enter_context(fused_head(model, places, labels, is_uniform=not self.compares))
            if any(self.shortcuts) and torch.is_grad_enabled():
                stack.enter_context(remaking_cheap_activations())
            logits = model(**inputs, use_cache=False).logits
        if self.shortcuts.fuses_head:
            return {"scores": row_sums(logits[:, 0], counts), "right": logits[:, 1].detach() > 0}
        logits = logits.flatten(0, 1).index_select(0, places).float()
        scores = -functional.cross_entropy(logits, labels, reduction="none")
        return {"scores": row_sums(scores, counts), "right": logits.detach().argmax(1) == labels}
