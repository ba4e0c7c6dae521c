"""A trained language model with its tokenizer: what `trainer.load` gives for one."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import nn

from trainer.checkpoint.sources import Weights
from trainer.config.data import DataConfig
from trainer.errors import UserError
from trainer.models.calling import autocast
from trainer.models.placeholders import load_all
from trainer.text.encoding import context_of
from trainer.text.generation import generate
from trainer.text.inputs import inputs_in
from trainer.text.preprocessing import TextPreprocessing
from trainer.text.reading.forms import prompt_in
from trainer.text.reading.streams import RowError
from trainer.text.trained import trained_model, with_trained
from trainer.text.writing import merged


@dataclass(frozen=True)
class Generation:
    prompt: str
    """The last message that was answered."""
    text: str
    is_cut: bool = False
    """Whether it reached the limit of tokens before it ended."""


@dataclass
class Generator:
    model: Any
    """A model of transformers in eval mode, with any adapter merged into it, unless its base is in 4 bits."""
    preprocessing: TextPreprocessing
    precision: str = "fp32"
    reading: DataConfig = field(default_factory=DataConfig)
    """Names the columns of a file of prompts."""

    @classmethod
    def of(cls, weights: Weights, device: torch.device, model: nn.Module | None = None) -> "Generator":
        recorded = TextPreprocessing.of(weights.preprocessing, weights.origin)
        own = trained_model(weights, recorded, device) if model is None else with_trained(model, weights)
        is_merged = model is None and not recorded.quantize_base
        return cls(load_all(merged(own) if is_merged else own, device).to(device), recorded)

    @property
    def tokenizer(self) -> Any:
        return self.preprocessing.description.tokenizer

    def predict(
        self, prompts: Any, max_new_tokens: int = 256, temperature: float = 0, batch_size: int = 8
    ) -> list[Generation]:
        """Answers each prompt, in order.

        Args:
            prompts: A text, a row in any form that training takes, or the path of a file of rows; or a list of those.
                An answer that a row ends in is left out.
            max_new_tokens: The limit for each answer.
            temperature: Above 0, tokens are drawn at random. Otherwise the likeliest is taken.
            batch_size: How many are computed at a time.
        """
        return list(self.stream(prompts, max_new_tokens, temperature, batch_size))

    def stream(
        self, prompts: Any, max_new_tokens: int = 256, temperature: float = 0, batch_size: int = 8
    ) -> Iterator[Generation]:
        """Yields what `predict` returns, with one batch in memory."""
        if max_new_tokens < 1 or batch_size < 1 or temperature < 0:
            raise UserError("max_new_tokens and batch_size must be 1 or more, and temperature 0 or more.")
        is_one = isinstance(prompts, list) and prompts and isinstance(prompts[0], dict) and "role" in prompts[0]
        each, context = (
            inputs_in([prompts] if is_one else prompts, self._asked, self.reading),
            context_of(self.preprocessing.description),
        )
        sampling = {"do_sample": True, "temperature": float(temperature)} if temperature else {}
        while batch := list(islice(each, batch_size)):
            limits = [min(max_new_tokens, context - len(ids)) if context else max_new_tokens for _, ids in batch]
            # A prompt near the model's limit must not shorten the answers beside it.
            for part in [range(len(batch))] if len(set(limits)) == 1 else [[at] for at in range(len(batch))]:
                asked, most = [batch[at] for at in part], limits[part[0]]
                with autocast(self.model.device, self.precision):
                    written = generate(self.model, [ids for _, ids in asked], max_new_tokens=most, **sampling)
                for (prompt, _), ids in zip(asked, written, strict=True):
                    yield Generation(prompt, self.tokenizer.decode(ids, skip_special_tokens=True), len(ids) == most)

    def _asked(self, row: Any, reading: DataConfig) -> tuple[str, list[int]]:
        conversation, known = prompt_in(row, reading), self.preprocessing
        if not (conversation.messages and conversation.messages[-1]["content"].strip()):
            raise RowError("its prompt is empty. Fill it in, or remove it")
        ids, context = known.encoder.prompt(conversation, known.continues, known.joint), context_of(known.description)
        if context and len(ids) >= context:
            raise RowError(f"its prompt has {len(ids):,} tokens, and the model takes {context:,} at most. Shorten it")
        return conversation.messages[-1]["content"], ids
