"""The Python entry point. It imports torch only once the config is known to be right."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

from trainer.config import Config, ConfigLike, updated
from trainer.config.schema import ModelConfig
from trainer.distributed.launch.placement import placement
from trainer.distributed.launch.settings import follow_launcher, process_count
from trainer.engine.folder_name import default_folder
from trainer.engine.objects import Result, UserObjects
from trainer.engine.recipe import with_recipe
from trainer.errors import UserError
from trainer.utils.imports import without_collecting
from trainer.utils.signals import StopRequest, handling

if TYPE_CHECKING:
    import torch
    from torch import nn

    from trainer.inference.classifier import Classifier, Ensemble
    from trainer.inference.generator import Generator

T = TypeVar("T")
Step = Callable[[Any, Any], Any]


def fit(
    config: ConfigLike = (),
    *overrides: ConfigLike,
    model: "nn.Module | Callable[[], nn.Module] | None" = None,
    train_data: Any = None,
    val_data: Any = None,
    loss: Callable[[Any, Any], Any] | Literal["model"] | None = None,
    metrics: Mapping[str, Any] | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
    count: Callable[[Any], Any] | None = None,
    optimizer: "Callable[[nn.Module], torch.optim.Optimizer | Mapping[str, torch.optim.Optimizer]] | None" = None,
    scheduler: "Callable[[torch.optim.Optimizer, int], Any] | None" = None,
    callbacks: Sequence[Any] | None = None,
    step: Step | Mapping[str, Step] | None = None,
    batch_loss: Callable[[dict[str, Any]], Any] | None = None,
) -> Result:
    """Trains, with the same loop as `trainer train`.

    Args:
        config: A mapping, a Config, a file, a shipped config's name, a "key=value" string, or a list of those.
        overrides: More of the same. Later ones win.
        model: Replaces `model.name`, and is trained in place. It may be a function that builds the module.
        train_data: Replaces `data.source`: a dataset of (inputs, target) pairs or of dicts, which may be iterable.
        val_data: Like `train_data`, or a dict of such by name. Without it, the run has no validation.
        loss: Takes a batch's outputs and targets, and gives its mean or one value a sample.
            "model" takes the model's own. Default: that, if batches are dicts and it has one; else cross-entropy.
        metrics: By name, functions like `loss`, or torchmetrics objects for figures of the whole validation set.
        collate: Makes (inputs, targets) or a dict from a list of samples. Default: PyTorch's.
        count: Takes a batch's targets, and gives the number of terms that the loss is a mean of. By default
            that is measured. With `step`, it takes the batch, and for several means gives a dict.
        optimizer: Takes the model, and gives an optimizer. Replaces the optim keys, but for clip_norm.
        scheduler: Takes the optimizer and the run's steps, and gives a scheduler. Replaces the schedule keys.
        callbacks: Objects with any of on_start, on_step, on_eval, on_end, state_dict and load_state_dict.
        step: Takes the model and a batch, and gives the loss, or a dict with it under "loss" beside figures to log.
            A dict of such functions gives phases, for which `optimizer` gives a dict with the same keys.
        batch_loss: Takes what `step` gave for all of a step's samples, as a dict of tensors, and gives the loss.

    Raises:
        UserError: The config, the data or the objects cannot work.
        RunError: A fault with a known cause, such as a full disk or a loss that is not finite.
        Stopped: SIGTERM, SIGINT, SIGHUP or SIGUSR1 stopped the run, and it is saved.
    """
    objects = UserObjects(
        model, train_data, val_data, loss, metrics, collate, count, optimizer, scheduler, callbacks, step, batch_loss
    )
    settled, processes = _settle(with_recipe(config, *overrides, script=sys.argv[1:], objects=objects), objects)
    if processes == 1:
        return _run(settled, objects, model_everywhere=True)
    from trainer.distributed.launch.spawn import spawn

    result = spawn(partial(_run, settled, objects), processes)
    if model is None or isinstance(model, type) or not hasattr(model, "state_dict"):
        return result
    given = cast("nn.Module", model)
    trained, own = result.model.state_dict(), given.state_dict()
    given.load_state_dict({name: trained[name] for name in own})
    # Quantized training has added its ranges to the other processes' copy, and not to this one.
    return replace(result, _model=given) if trained.keys() == own.keys() else result


def evaluate(
    config: ConfigLike = (),
    *overrides: ConfigLike,
    model: "nn.Module | None" = None,
    val_data: Any = None,
    loss: Callable[[Any, Any], Any] | Literal["model"] | None = None,
    metrics: Mapping[str, Any] | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
    count: Callable[[Any], Any] | None = None,
    step: Step | Mapping[str, Step] | None = None,
    batch_loss: Callable[[dict[str, Any]], Any] | None = None,
) -> dict[str, Any]:
    """Scores a model as `fit` validates it, on any layout, and writes nothing. The arguments are those of `fit`.

    Returns:
        The figures under their names in a summary, such as val_loss.
    """
    objects = UserObjects(model, None, val_data, loss, metrics, collate, count, step=step, batch_loss=batch_loss)
    settled = follow_launcher(config, *overrides, script=sys.argv[1:])
    if not settled.task.factory:
        replace(objects, train_data=val_data).check(settled)
        objects.check_trained(settled)
    if (processes := _left_to_start(settled)) == 1:
        return _score(settled, objects)
    from trainer.distributed.launch.spawn import spawn

    return spawn(partial(_score, settled, objects), processes)


def _score(config: Config, objects: UserObjects) -> dict[str, Any]:
    from trainer.engine.score import score

    return score(config, objects)


def load(
    run: "str | os.PathLike[str] | Result | Sequence[str | os.PathLike[str] | Result]",
    weights: Literal["last", "best", "ema"] = "last",
    *,
    model: "nn.Module | str | None" = None,
    device: "str | torch.device" = "cpu",
) -> "Classifier | Ensemble | Generator":
    """Loads a trained model with its classes and preprocessing. It needs no DeepSpeed and no process group.

    A language model gives a `Generator`, and any other a `Classifier`.

    Args:
        run: A run, a checkpoint, a .safetensors, .onnx or .pt2 file, or a pretrained model's name.
            A run of several folds, or a list of runs, gives their average.
        weights: Which of a run's weights.
        model: A module to load them into, or a `model.name`. Needed if the run was given its model as an object.
            For text, a name says where the base is, if it has moved.
        device: Where it computes. An exported file runs on the CPU.

    Raises:
        UserError: There is no such model, or its weights do not fit.
    """
    import torch

    from trainer.inference.classifier import Ensemble
    from trainer.inference.loading import find_trained, with_folds
    from trainer.inference.settings import eval_settings

    def one(location: str, model: "nn.Module | str | None") -> Any:
        trained = find_trained(location, weights)
        if isinstance(model, str) and trained.weights and trained.modality_name == "text":
            trained, model = eval_settings(location, [{"model.name": model}], weights).trained, None
        if trained.weights and trained.generates:
            from trainer.inference.generator import Generator

            if len(locations) > 1:
                raise UserError("Language models cannot be averaged. Name one run.")
            return Generator.of(trained.weights, torch.device(device), cast("nn.Module | None", model))
        if trained.export and (model is not None or torch.device(device).type != "cpu"):
            raise UserError(
                f"{location} is an export, which brings its model and runs on the CPU. Pass neither of the two."
            )
        return trained.classifier(torch.device(device), ModelConfig(name=model) if isinstance(model, str) else model)

    runs = [run] if isinstance(run, str | os.PathLike | Result) else run
    locations = [fold for own in runs for fold in with_folds(own.dir if isinstance(own, Result) else os.fspath(own))]
    if not locations:
        raise UserError("The list of runs is empty. Name at least one.")
    return (
        one(locations[0], model) if len(locations) == 1 else Ensemble([one(own, deepcopy(model)) for own in locations])
    )


def on_every_process(work: Callable[[Config], T], config: ConfigLike, trains: bool = True) -> T:
    """Starts the processes that the config asks for, unless a launcher has. Gives the first one's result."""
    settled = with_recipe(config) if trains else follow_launcher(config)
    settled, processes = _settle(settled, UserObjects()) if trains else (settled, _left_to_start(settled))
    if processes == 1:
        return work(settled)
    from trainer.distributed.launch.spawn import spawn

    return spawn(partial(work, settled), processes)


def _run(config: Config, objects: UserObjects, model_everywhere: bool = False) -> Result:
    stop = StopRequest(speaks=placement().rank == 0)
    with handling(stop):
        with without_collecting():
            import torch._dynamo  # noqa: F401 (the first optimizer would import it)

            from trainer.engine.folds import run_folds
            from trainer.engine.run import run
            from trainer.modality import load_modality

            load_modality(config.data.modality)

        runs_all_folds = config.data.folds and config.data.fold is None and objects.train_data is None
        return (run_folds if runs_all_folds else run)(config, objects, stop, model_everywhere)


def run_for_summary(config: Config, callbacks: Sequence[Any] = ()) -> dict[str, Any]:
    """Trains without returning the model, so that a process that only starts others stays small."""
    return _run(config, UserObjects(callbacks=callbacks or None)).summary


def _settle(config: Config, objects: UserObjects) -> tuple[Config, int]:
    """Returns the config with a folder, and the number of processes to start here."""
    if not config.task.factory:  # its objects are checked where they are made
        objects.check(config)
    sweep, trial = os.environ.get("WANDB_SWEEP_ID"), os.environ.get("WANDB_RUN_ID")
    # Two trials may draw the same values, and a fixed run.dir would hold only the first.
    if sweep and trial and trial not in PurePath(around := config.run.dir or "runs").name:
        config = updated(config, {"run.dir": f"{around.rstrip('/')}/{sweep}/{trial}"})
    if config.run.dir is None:
        config = updated(config, {"run.dir": default_folder(config, has_objects=bool(objects.given))})
    return config, _left_to_start(config)


def _left_to_start(config: Config) -> int:
    return 1 if placement().launched else process_count(config)
