"""What a language model learns: the next token, or which of two answers is preferred."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.data import Batch, to_device
from trainer.data.records import evenly_spaced
from trainer.distributed.world import World
from trainer.models.calling import Forward
from trainer.tasks.base import Task
from trainer.tasks.counts import labels_counted
from trainer.tasks.named_metrics import IGNORED
from trainer.text.encoding import FLAG
from trainer.text.packing import arranged
from trainer.text.preprocessing import TextPreprocessing
from trainer.text.records import TokenRecords
from trainer.text.reference_scores import ReferenceScores
from trainer.text.scoring import Scoring, Shortcuts

_MULTIPLE = 64  # of tokens in a packed sequence, in half precision
_PROMPTS, _LOOKED_AT, _NEW_TOKENS, _OF_A_DOCUMENT = 4, 32, 64, 16


@dataclass(frozen=True)
class Prompts:
    """The few prompts that the report shows answered."""

    tokens: Sequence[list[int]]
    new_tokens: int
    in_step: bool  # several processes generate, and may share the weights
    tokenizer: Any

    @classmethod
    def among(cls, records: TokenRecords, context: int | None, in_step: bool) -> "Prompts":
        """Takes the shortest of some rows from all over the set."""
        rows = (records.row(index)[0] for index in evenly_spaced(len(records), _LOOKED_AT))
        starts = (
            row[: first if (first := int((row >= FLAG).argmax())) > 1 else min(_OF_A_DOCUMENT, len(row) // 2)]
            for row in rows
        )
        chosen = sorted(dict.fromkeys(tuple((one & ~FLAG).tolist()) for one in starts), key=len)[:_PROMPTS]
        room = min(_NEW_TOKENS, context - len(chosen[-1])) if context else _NEW_TOKENS
        return cls(list(map(list, chosen)), room, in_step, records.tokenizer)


class OnTokens(Task):
    may_generate = False
    compares = False

    model: Scoring

    def __init__(self, model: nn.Module, shortcuts: Shortcuts, prompts: Prompts | None = None) -> None:
        self.model, self._prompts, self.has_answers = (
            Scoring(model, self.compares, shortcuts),
            prompts,
            prompts is not None,
        )
        self._multiple = 1

    def place(self, device: torch.device, precision: str) -> None:
        self._multiple = 1 if precision == "fp32" else _MULTIPLE

    def repeated_blocks(self) -> tuple[str, ...]:
        from transformers import GradientCheckpointingLayer

        return tuple(path for path, one in self.model.named_modules() if isinstance(one, GradientCheckpointingLayer))

    def compilable_flops(self, tokens: float) -> float:
        is_plain = self.model.shortcuts.packs and not self.may_vary
        weights = list(self.model.parameters())
        is_quantized = not all(one.is_floating_point() for one in weights)
        return (
            tokens * sum(one.numel() * (4 + 2 * one.requires_grad) for one in weights) * (is_plain and not is_quantized)
        )

    def give_back(self) -> None:
        self.model.give_back()

    def forward(self, model: Forward, batch: Batch) -> Any:
        inputs = arranged(batch.on_host, self.model.shortcuts.packs, self._multiple)
        return model(to_device(inputs, batch.targets.device))

    def answers(self, model: Forward) -> list[tuple[str, str]]:
        own = self._prompts
        assert own
        written = model({"prompts": own.tokens, "max_new_tokens": own.new_tokens, "synced_gpus": own.in_step})
        return [
            (own.tokenizer.decode(asked), own.tokenizer.decode(said))
            for asked, said in zip(own.tokens, written, strict=True)
        ]


class NextToken(OnTokens):
    """The loss is the mean over a step's trained tokens."""

    train_metrics, val_metrics = ("token_accuracy",), ("loss", "token_accuracy")
    counts = dict.fromkeys(val_metrics, partial(labels_counted, first=1))

    def losses(self, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        return {"loss": -outputs["scores"].sum() / (batch.targets[:, 1:] != IGNORED).sum().clamp(min=1)}

    def measure(self, outputs: Any, batch: Batch, training: bool) -> dict[str, Any]:
        return {"token_accuracy": outputs["right"]} | ({} if training else self.losses(outputs, batch))

    def derived(self, means: Mapping[str, float]) -> dict[str, float]:
        return {"perplexity": torch.tensor(means["loss"], dtype=torch.float64).exp().item()}


def _pairs(batch: Batch) -> float:
    return int((batch.targets[::2] != IGNORED).any(1).sum())


class Preference(OnTokens):
    """Direct preference optimization. An answer's reward is beta times its log-probability over the reference's."""

    compares, beta = True, 0.1
    train_metrics = ("margin", "accuracy", "chosen_reward", "rejected_reward")
    val_metrics = ("loss", *train_metrics)
    counts = dict.fromkeys(val_metrics, _pairs)
    _kept: ReferenceScores | None = None

    def keep_reference_scores(self, pairs: int, fingerprint: str) -> None:
        """They are stored under the data's fingerprint, so that a run which goes on with other data finds none."""
        self._kept = ReferenceScores(pairs)
        self.stateful = {f"reference scores of {fingerprint}": self._kept}

    def begin_step(self, batches: Sequence[Batch], world: World, may_skip_modules: bool) -> None:
        if self._kept and (own := [one.indices for one in batches if one.indices is not None]):
            self._kept.begin_step(own, world)
        self._may_skip = may_skip_modules

    def end_step(self, world: World) -> None:
        if self._kept:
            self._kept.end_step(world)

    def forward(self, model: Forward, batch: Batch) -> Any:
        if not self._kept or batch.indices is None:
            return super().forward(model, batch)
        if self._kept.has_the_step:
            outputs = super().forward(lambda inputs: model(inputs | {"with_reference": not self._may_skip}), batch)
            return outputs | {"reference": self._kept.of(batch.indices)}
        outputs = super().forward(model, batch)
        self._kept.note(batch.indices, outputs["reference"])
        return outputs

    def _rewards(self, outputs: Any) -> Sequence[Tensor]:
        return (self.beta * (outputs["scores"] - outputs["reference"])).view(-1, 2).unbind(1)

    def losses(self, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        chosen, rejected = self._rewards(outputs)
        return {"loss": -functional.logsigmoid(chosen - rejected).mean()}

    def measure(self, outputs: Any, batch: Batch, training: bool) -> dict[str, Any]:
        chosen, rejected = self._rewards(outputs)
        figures = dict(zip(self.train_metrics, (chosen - rejected, chosen > rejected, chosen, rejected), strict=True))
        return figures if training else figures | self.losses(outputs, batch)


def token_task(
    recorded: TextPreprocessing, model: nn.Module, shortcuts: Shortcuts, prompts: Prompts | None = None
) -> OnTokens:
    if recorded.kind == "language_model":
        return NextToken(model, shortcuts, prompts)
    task = Preference(model, shortcuts, prompts)
    task.beta = recorded.dpo.beta
    return task
