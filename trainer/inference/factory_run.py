"""A run whose `task.factory` brought its own data, loss or step, which the commands get by calling it again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer.checkpoint.format import DamagedError, RunRecord
from trainer.checkpoint.run_folder import RECORD
from trainer.checkpoint.sources import RETRY_SECONDS, Choice, Weights
from trainer.checkpoint.weights import load_exactly
from trainer.config import Config, load_config
from trainer.config.layers import gather, updated
from trainer.config.schema import TaskConfig
from trainer.data.collation import Collation
from trainer.engine.objects import UserObjects
from trainer.errors import UserError
from trainer.inference.loading import find_trained
from trainer.inference.rebuild import factory_objects
from trainer.models.calling import call_model, described, logits_of
from trainer.models.hugging_face import named_arguments, pretrained_parts, without_cache
from trainer.storage import open_store

_OF_USE = ("backend.", "eval.", "task.factory", "task.args")


@dataclass(frozen=True)
class FactoryRun:
    weights: Weights
    config: Config  # the run's own, on the layout that is asked for now
    objects: UserObjects  # with the trained model

    def inputs_of(self, samples: list[Any]) -> Any:
        """Collates samples as the run did, and leaves out their targets."""
        objects = self.objects
        if objects.step is not None:
            return Collation(objects.collate, "step")(samples)[0]
        batch = Collation(objects.collate, arguments=named_arguments(objects.model)).collated(samples)
        if isinstance(batch, Mapping):
            return {name: value for name, value in batch.items() if name not in ("labels", "label")}
        return batch if isinstance(batch, Tensor) else batch[0]

    def answering(self) -> "Answering":
        if self.objects.step is not None and self.objects.batch_loss is None:
            raise UserError(
                f"The step of {self.weights.origin} gives a loss, and does not say what the model answers. In Python, "
                "call or export the part that you need of trainer.load(run).model."
            )
        return Answering(self.objects.model, self.objects.step).eval()


class Answering(nn.Module):
    """Gives a model's scores, or what a step gives its `batch_loss`, by name and with a row for each sample."""

    def __init__(self, model: nn.Module, step: Any) -> None:
        super().__init__()
        self.model, self._step, self._parts = model, [step], pretrained_parts(model)

    def forward(self, inputs: Any) -> dict[str, Tensor]:
        with without_cache(self._parts):
            if step := self._step[0]:
                return dict(step(self.model, inputs))
            outputs = call_model(self.model, inputs, channels_last=False)
        if not (isinstance(scores := logits_of(outputs), Tensor) and scores.ndim):
            raise UserError(
                f"The model gives {described(outputs)}, and no scores with a row for each sample. In Python, call "
                "trainer.load(run).model."
            )
        return {"logits": scores}


def find_factory_run(
    location: str | None, layers: Sequence[str], choice: Choice, for_scoring: bool = False
) -> FactoryRun | None:
    """Returns None for any other model. On `data.source`, only a score needs the factory's loss, metrics or step."""
    if not location or not ("://" in location or Path(location).expanduser().is_dir()):
        return None
    try:
        record = RunRecord.read(open_store(location, RETRY_SECONDS), RECORD)
    except DamagedError:  # such as a checkpoint's folder. The usual way to a model names any fault
        return None
    if not record.config["task.factory"] or (record.preprocessing and not for_scoring):
        return None
    weights = (trained := find_trained(location, choice)).weights
    assert weights
    given = {key: setting.value for key, setting in gather(layers).items()}
    named = {key.removeprefix("task.args."): value for key, value in given.items() if key.startswith("task.args.")}
    objects = factory_objects(weights, TaskConfig.model_construct(factory=given.get("task.factory"), args=named))
    if record.preprocessing and all(one is None for one in (objects.loss, objects.metrics, objects.step)):
        return None
    if idle := [key for key in given if not key.startswith(_OF_USE)]:
        raise UserError(f"{idle[0]} does not apply to a run of task.factory, which brings its own objects. Remove it.")
    if objects.model is None:
        objects = replace(objects, model=trained.classifier(torch.device("cpu")).model)
    else:
        load_exactly(objects.model, weights)
    asked = load_config([layer for layer in layers if not layer.startswith("task.")])
    kept = {key: value for key, value in record.config.items() if not key.startswith(("backend.", "model."))}
    precision = record.config["backend.precision"] if asked.backend.precision == "auto" else asked.backend.precision
    own = {key: value for key, value in given.items() if key.startswith("eval.")}
    settings = {"backend": asked.backend.model_dump() | {"precision": precision}, "task.factory": None, "task.args": {}}
    return FactoryRun(weights, updated(Config(), kept | own | settings), objects)
