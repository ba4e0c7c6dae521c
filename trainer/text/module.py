"""The data of a run on text: its loaders, its sampler, and what it says of its rows."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trainer.config import Config
from trainer.config.plan import batch_size_for
from trainer.data import Batch, DataModule
from trainer.data.records import Split
from trainer.data.sampler import MixSampler, Sampler, make_sampler
from trainer.data.splits.module import module_of_splits
from trainer.data.splits.opening import Splits
from trainer.errors import UserError
from trainer.text.loader import TextLoader
from trainer.text.models import drops_attention
from trainer.text.preprocessing import TextPreprocessing
from trainer.text.records import TokenRecords
from trainer.text.steps import EvenTokens, TokenSteps
from trainer.utils import some_of

_PROBE_TOKENS, _TOKENS_FOR_MEMORY = 12, 32
_EXACT_PASSES, _TOKENS_IN_AN_EXACT_PASS = 8, 4096


@dataclass(frozen=True, kw_only=True)
class TextData(DataModule):
    """The passes before step 1 get a few tokens of each row, so that they cost little however long the rows are."""

    train: TextLoader
    recorded: TextPreprocessing
    samples_an_epoch: int
    tokens_for_memory: int

    @property
    def epoch_samples(self) -> int:
        return self.samples_an_epoch

    def batch_of(self, indices: np.ndarray, done: float = 0) -> Batch:
        return self.train.batch(indices % len(self.train), _PROBE_TOKENS)

    def largest_example(self, samples: int) -> Batch:
        return self.train.batch(np.full(samples, self.train.records.lengths.argmax()), self.tokens_for_memory)


def text_data(
    config: Config, splits: Splits[TokenRecords], recorded: TextPreprocessing, device: torch.device
) -> TextData:
    train, weights = splits.train, list((config.data.mix or {}).values())
    loaders = {split: recorded.loader(records, 0, device) for split, records in splits.sources.items()}
    loaders["train"].weights = weights
    sampler = _mixing(config, train, weights) if weights else make_sampler(config, len(train), train.labels)
    planned, samples, batch = dict[str, Any](), len(train), batch_size_for(config.train, len(train))
    if config.train.batch_tokens:
        sampler, planned, samples = _by_tokens(config, train, sampler)
        batch = planned["train.batch_size"]
    elif not train.has_labels:
        sampler = EvenTokens(sampler, train.column("length"))
    longest = int(train.lengths.max())
    if config.backend.exact and config.train.micro_batch_size == "auto" and not train.has_labels:
        most = max(1, min(batch // _EXACT_PASSES, _TOKENS_IN_AN_EXACT_PASS // longest))
        planned["train.micro_batch_size"] = next(size for size in range(most, 0, -1) if batch % size == 0)
    # The memory of plain attention grows with the square of the length, and that of the fused kind in proportion.
    measured = longest if drops_attention(recorded.description.config) else min(longest, _TOKENS_FOR_MEMORY)
    forms = dict.fromkeys(form for cache in train.caches for form in cache.facts.forms)
    return module_of_splits(
        TextData,
        config,
        splits,
        loaders,
        sampler=sampler,
        description=some_of(forms, 3),
        notes=tuple(line for split in splits.sources for line in _notes(splits, split, recorded)),
        counted={f"{split}_{name}": count for split in splits.sources for name, count in counts(splits, split).items()},
        preprocessing=recorded.model_dump(),
        recorded=recorded,
        rate_names=() if config.train.batch_tokens else ("samples_per_second",),
        has_mappings=True,
        pads=True,
        planned=planned,
        samples_an_epoch=samples,
        tokens_a_sample=float(train.column("length").mean()),
        tokens_for_memory=measured,
        largest_over_example=longest / measured,
    )


def _mixing(config: Config, train: TokenRecords, weights: list[float]) -> Sampler:
    for number, name in enumerate(config.data.mix or ()):
        if number not in train.sources or weights[number] / sum(weights) * len(train) < 1:
            raise UserError(
                f"An epoch would draw no row of {name}. Raise its weight in data.mix, or give it more rows."
            )
    return MixSampler(config.seed, train.sources, weights)


def _by_tokens(config: Config, train: TokenRecords, base: Sampler) -> tuple[Sampler, dict[str, Any], int]:
    """Returns the sampler, and the keys and samples of a plan with as many steps and micro-batches as it needs."""
    most, lengths, micro = config.train.batch_tokens or 0, train.column("length"), config.train.micro_batch_size
    if lengths.max() > most:
        raise UserError(
            f"{train.name(int(lengths.argmax()))} has {lengths.max():,} tokens, and train.batch_tokens is {most:,}. "
            "Raise that, or lower text.max_tokens."
        )
    sampler, epochs = TokenSteps(base, lengths, most), config.train.epochs
    steps = config.train.steps or sampler.steps_in(epochs or 1)
    rows = 1 << int(math.log2(min(most / lengths.mean(), len(train))))
    rows = rows if micro == "auto" else max(micro, rows - rows % micro)
    an_epoch = math.ceil(steps / epochs) if epochs and epochs >= 1 else sampler.steps_in(1)
    return sampler, {"train.batch_size": rows, "train.steps": steps, "train.epochs": None}, an_epoch * rows


def counts(splits: Splits[TokenRecords], split: Split) -> dict[str, int]:
    """The rows that were left out go with the split that listed them, so those of a hold-out go with training."""
    records, listed = splits.sources[split], splits.opened[split].caches if split in splits.opened else ()
    trained = {} if records.has_labels else {"trained_tokens": int(records.column("trained").sum())}
    return {
        "tokens": int(records.column("length").sum()),
        **trained,
        "rows_cut": int(records.column("is_cut").sum()),
        "rows_left_out": sum(cache.facts.left_out for cache in listed),
    }


def _notes(splits: Splits[TokenRecords], split: Split, recorded: TextPreprocessing) -> list[str]:
    own, listed = counts(splits, split), splits.opened[split].caches if split in splits.opened else ()
    line = f"{split}: {own['tokens']:,} tokens"
    line += f", of which {own['trained_tokens']:,} count in the loss" if "trained_tokens" in own else ""
    line += f"; {own['rows_cut']:,} rows are cut at {recorded.max_tokens:,} tokens" if own["rows_cut"] else ""
    if places := [cache.name(*place) for cache in listed for place in cache.facts.left_out_at]:
        line += f"; {own['rows_left_out']:,} rows have nothing to train and are left out, such as {places[0]}"
    if lacking := sum(cache.facts.without_system for cache in listed):
        line += f"; the chat template leaves out the system's message of {lacking:,} rows"
    return [line]
