"""What a model of transformers needs beside its batch, to compute what it would in a plain loop."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from trainer.data import Batch
from trainer.models.calling import Forward
from trainer.models.hugging_face import (
    hides_packing,
    is_pretrained,
    named_arguments,
    pretrained_parts,
    unwrapped,
    without_cache,
)

_OF_THE_DECODER = {"labels", "decoder_input_ids", "decoder_inputs_embeds"}


class Feed:
    def __init__(self, model: nn.Module, is_plain: bool = True) -> None:
        """Without `is_plain`, it only turns off the cache of a model that is not within another."""
        self._parts = pretrained_parts(model) if is_plain or is_pretrained(unwrapped(model)) else []
        self._is_plain, arguments = is_plain, named_arguments(model)
        has_decoder = any(part.config.is_encoder_decoder and part.can_generate() for part in self._parts)
        self._needs_labels = is_plain and has_decoder and (arguments is None or "labels" in arguments)

    @contextmanager
    def inputs(self, batch: Batch) -> Iterator[Any]:
        """Yields the batch's inputs, and spans their pass."""
        inputs = batch.inputs
        if self._parts and self._is_plain and hides_packing(batch.on_host.inputs):
            inputs = {name: value for name, value in inputs.items() if name != "attention_mask"}
        # An encoder-decoder makes its decoder's inputs from the labels, and without them some take the source.
        lacks_labels = isinstance(inputs, Mapping) and _OF_THE_DECODER.isdisjoint(inputs)
        if self._needs_labels and lacks_labels and isinstance(batch.targets, Tensor):
            inputs = {**inputs, "labels": batch.targets}
        with without_cache(self._parts):
            yield inputs

    def __call__(self, model: Forward, batch: Batch) -> Any:
        with self.inputs(batch) as inputs:
            return model(inputs)
