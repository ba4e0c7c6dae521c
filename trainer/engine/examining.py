"""What is checked on the user's own model and loss before step 1, so that the run is a plain loop's or is refused."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from trainer.config.plan import Plan
from trainer.data import Batch, DataModule
from trainer.engine.counting import CountProbe, Finding
from trainer.errors import UserError
from trainer.models.copies import copy_of
from trainer.models.hugging_face import is_packed, pretrained_parts
from trainer.models.traceless import Changes, CollectiveError, leaving_no_trace
from trainer.tasks.base import Task
from trainer.tasks.count_rules import MARKS, columns_of
from trainer.utils import log, some_of
from trainer.utils.seeding import globals_restored

_ROWS_FOR_END_TOKENS = 16


@dataclass(frozen=True)
class Examination:
    findings: Mapping[str, Finding] = field(default_factory=dict)  # by the loss's name
    obstacle: str | None = None  # why no count could be measured

    @property
    def adds_up(self) -> bool | None:
        """Tells whether a batch may be cut, or returns None if that was not measured."""
        return all(one.rule for one in self.findings.values()) if self.findings else None


def examine(task: Task, data: DataModule) -> Examination:
    """Needs the model's weights, and no other process."""
    with _on_a_copy(task) as (copy, _), warnings.catch_warnings(action="ignore"):  # such as those about a single row
        measured = CountProbe(copy, data).measure()
    return Examination(obstacle=measured) if isinstance(measured, str) else Examination(measured)


@contextmanager
def _on_a_copy(task: Task) -> Iterator[tuple[Task, Changes]]:
    """A loss may count its calls. One that cannot be copied, as when it holds a lock, is measured itself."""
    with suppress(Exception):
        task = copy_of(task, {id(module): module for module in task.model.modules()})
    with globals_restored(), leaving_no_trace(task.model) as changes:
        yield task.by_rows, changes


def check_training_pass(task: Task, example: Batch, plan: Plan, processes: int) -> None:
    """Raises for a collective, and for a pass that changes weights, which the parts of a batch would do otherwise."""
    with _on_a_copy(task) as (copy, changes):
        changed = _changed_by_a_pass(copy, example, changes)
        initialised = changed and changed - _changed_by_a_pass(copy, example, changes)
    if initialised:
        raise UserError(
            f"The model sets {some_of(sorted(initialised))} from its first batch, and would see only a part of that. "
            "Call the model on one batch before you pass it, or use one process with "
            f"train.micro_batch_size={plan.batch_size}."
        )
    if changed and processes > 1:
        raise UserError(
            f"The forward pass changes {some_of(sorted(changed))}, so each process would get other weights. "
            "Compute with a changed copy instead, as torch.nn.utils.parametrize does, or use one process."
        )


def _changed_by_a_pass(task: Task, batch: Batch, changes: Changes) -> set[str]:
    try:
        with torch.no_grad():
            task.losses(task.trial(batch).run(training=True), batch.on_host)
    except CollectiveError:
        raise
    except Exception:  # training will show it, with its cause
        pass
    return changes.take_weights()


def check_unmeasured(obstacle: str, task: Task, batch: Batch, plan: Plan) -> None:
    """Raises where a batch would be cut by a count that is only a guess. `batch` is one micro-batch."""
    # Rows without a single term have no loss to measure, and a run of only such rows fails by itself.
    if task.count_origin == "given" or (task.counts and not any(task.counted(batch).values())):
        counted = "its counted terms" if task.counts else "samples"
        log.warning(f"The loss cannot be measured ({obstacle}), so it is taken to be a mean over {counted}.")
        return
    with _on_a_copy(task) as (copy, _):  # a loss that cannot train at all has a better message of its own
        copy.losses(copy.trial(batch).run(grad=True, training=True), batch.on_host)
    raise UserError(
        f"What the loss is a mean of cannot be measured ({obstacle}), and cutting the batch by a guess could change "
        f"the step. Mend that, pass count=, or use one micro-batch (train.micro_batch_size={plan.batch_size})."
    )


def check_examination(found: Examination, task: Task, example: Batch, plan: Plan, processes: int) -> None:
    """Raises if the run would not be the whole batch's, and says what was measured."""
    is_cut, whole = plan.passes(processes) > 1, f"one micro-batch (train.micro_batch_size={plan.batch_size})"
    for name, (rule, first_holds) in found.findings.items():
        title, is_given = "The loss" if name == "loss" else f"The loss {name}", task.count_origin == "given"
        if task.spans_batch:
            if is_cut and not first_holds:
                raise UserError(
                    f"The rows of {name} that step gives depend on the other samples of their batch, or on its "
                    f"padding. Leave all that spans samples to batch_loss, or use {whole}."
                )
        elif rule and is_given and not first_holds:
            if is_cut:
                raise UserError(f"{title} is {rule.words}, as measured, and count gives another number. Remove count.")
        elif rule:
            log.info(f"{title} is {rule.words}, as measured.")
        elif is_given:
            if is_cut:
                log.warning(f"{title} is not the mean of its parts by your count, so it depends on the micro-batch.")
        elif is_packed(example.on_host.inputs):
            raise UserError(
                f"{title} of packed rows is not that of their parts, as when the documents see each other. Pad the "
                "rows instead, or if the model keeps the documents apart, pass count=."
            )
        elif not is_cut and processes > 1:
            log.warning(f"{title} needs its batch whole, so one process does the work. To share it, use batch_loss=.")
        elif is_cut:
            raise UserError(
                f"{title} of a batch is not the mean of its parts' losses, over samples or over any labels, nor is "
                "it their sum. So cutting the batch would change the step. If it is a mean over something else, pass "
                "count=. For several means, give them apart from step=. If it spans samples, as a contrastive loss "
                f"does, use step= and batch_loss=. Or use {whole}."
            )


def check_end_tokens(task: Task, data: DataModule) -> None:
    """Raises if the rows of a language model end with a token that no label teaches, so that it would never stop."""
    writers = [
        part for part in pretrained_parts(task.model) if part.can_generate() and not part.config.is_encoder_decoder
    ]
    ends = [end for part in writers for end in np.ravel(getattr(part.config, "eos_token_id", [])) if end is not None]
    if not ends:
        return
    hidden = None
    for indices in data.spread(_ROWS_FOR_END_TOKENS)[:, None]:
        columns = columns_of(data.batch_of(indices).on_host)
        ids, labels = columns.get("input_ids"), columns.get("labels")
        if not (isinstance(ids, Tensor) and isinstance(labels, Tensor) and ids.ndim == 2 and ids.shape == labels.shape):
            return
        if torch.isin(labels[:, 1:], wanted := torch.tensor(ends, device=ids.device)).any():
            return
        is_read = columns.get("attention_mask", torch.ones_like(ids)).flatten()[: ids.numel()].view_as(ids) != 0
        follows_a_label = torch.isin(ids[:, 1:], wanted) & is_read[:, 1:] & (labels[:, :-1] != MARKS[0])
        hidden = int(ids[:, 1:][follows_a_label][0]) if follows_a_label.any() else hidden
    if hidden is not None:
        raise UserError(
            f"The rows end with the end token ({hidden}), and its label is always -100, so the model would never learn "
            "to stop. DataCollatorForLanguageModeling does that where the pad token is the end token. Give the "
            "tokenizer another pad token, or give the rows labels and use DataCollatorForSeq2Seq."
        )
