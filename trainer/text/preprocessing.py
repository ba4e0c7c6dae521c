"""What a run on text records of its model and its tokens, and the way back from that to its base."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import torch
from pydantic import BaseModel, ConfigDict, PrivateAttr, ValidationError

from trainer.checkpoint.pretrained import Checkpoint
from trainer.config.text import DpoConfig, LoraConfig
from trainer.errors import UserError
from trainer.text.checkpoints import Description, describe, unpacked
from trainer.text.encoding import Encoder
from trainer.text.loader import TextLoader, to_classify


class Base(BaseModel):
    """The checkpoint, or the run, that a run has started from."""

    model_config = ConfigDict(frozen=True)

    name: str
    revision: str | None = None
    digest: str
    is_run: bool = False


class TextPreprocessing(BaseModel):
    model_config = ConfigDict(frozen=True)

    kind: str  # language_model, preference or labels
    base: Base | None  # None for a model that was given to `fit`
    args: dict[str, Any] = {}
    lora: LoraConfig = LoraConfig()
    dpo: DpoConfig = DpoConfig()
    quantize_base: str | None = None
    max_tokens: int
    piece_tokens: int
    train_on: str = "auto"
    template: str | None = None
    continues: bool = False  # it has learnt plain text alone, so a prompt is no turn of a conversation
    joint: str = ""  # what followed its prompts, if it has no template
    files: str | None = None  # the tokenizer and the config. A run with LoRA takes them from its base

    _encoder: Encoder | None = PrivateAttr(None)

    @classmethod
    def of(cls, recorded: Any, origin: str) -> Self:
        try:
            return cls.model_validate(recorded)
        except ValidationError:
            raise UserError(f"{origin} is not of a run on text, or its description is damaged. Name another.") from None

    def with_encoder(self, encoder: Encoder) -> Self:
        self._encoder = encoder
        return self

    @cached_property
    def checkpoint(self) -> Checkpoint:
        from trainer.text.trained import reopened  # a base may be a run, which has a base of its own

        assert self.base
        return reopened(self.base)

    @property
    def encoder(self) -> Encoder:
        if self._encoder is None:
            description = unpacked(self.files) if self.files else describe(self.checkpoint, self.args)
            self._encoder = Encoder(description, self.template, self.max_tokens, self.train_on)
        return self._encoder

    @property
    def description(self) -> Description:
        return self.encoder.description

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.max_tokens,)

    @property
    def _has_types(self) -> bool:
        return getattr(self.description.config, "type_vocab_size", 0) > 1

    def loader(self, records: Any, workers: int, device: torch.device) -> TextLoader:
        size = self.description.config.get_text_config().vocab_size
        if (largest := max(cache.facts.largest_id for cache in records.caches)) >= size:
            raise UserError(
                f"The tokenizer gives the token {largest:,}, and the model knows only {size:,}. Give the checkpoint "
                "its own tokenizer, or resize its embeddings."
            )
        return TextLoader(records, self.encoder.pad, self._has_types, device)

    def batch(self, prepared: Sequence[torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
        return to_classify([row.numpy() for row in prepared], self.encoder.pad, self._has_types)
