"""The part of a layout that trial passes show: what is gathered, computed again or kept whole, and what trains."""

from dataclasses import replace

from trainer.backend.fsdp_units import find_units
from trainer.backend.gradients import leaves_of
from trainer.backend.hardware import peak_flops
from trainer.backend.layout import Layout
from trainer.config import Config
from trainer.data import DataModule
from trainer.distributed.world import World
from trainer.models.blocks import find_blocks
from trainer.models.flops import flops_per_input_value
from trainer.models.hugging_face import is_peft, left_in_eval_mode, unwrapped
from trainer.models.probe import PROBE_SAMPLES, Trial
from trainer.models.stepping import Stepping, as_given
from trainer.models.varying import Trace, is_within, varying_modules
from trainer.tasks.base import Task

_TRACES = 4


def traced_layout(config: Config, task: Task, data: DataModule, trial: Trial, world: World, is_own: bool) -> Layout:
    """`is_own` says that the model or the step is the user's. The built-in models always use all their parameters."""
    backend, model = config.backend, task.model
    layout = Layout(
        units=find_units(trial) if backend.strategy == "fsdp" else (),
        blocks=find_blocks(trial) if backend.activation_checkpointing else (),
        repeated=task.repeated_blocks(),
        woken=_woken(trial, config.task.measure),
        flops=flops_per_input_value(trial) if peak_flops(backend, world.device) else None,
    )
    is_sharded = backend.strategy not in ("auto", "ddp")
    if not (is_own or backend.whole_modules) or not (is_sharded or backend.exact):
        return layout
    batches = list(map(data.batch_of, data.spread(_TRACES * PROBE_SAMPLES).reshape(_TRACES, PROBE_SAMPLES)))
    traces = {one.phase: [Trace(one.trial(batch), at) for at, batch in enumerate(batches)] for one in task.phases}
    whole = varying_modules(model, traces.values(), backend.whole_modules)
    if isinstance(model, Stepping) and model.needs_gradients:  # its own backward pass would find the weights freed
        whole = ("",)
    units = tuple(unit for unit in layout.units if not is_within(unit, whole))
    paths = {module: path for path, module in model.named_modules()}
    gathering = {"fsdp": units, "zero3": [path for path in paths.values() if not is_within(path, whole)]}
    watched = gathering.get(backend.strategy, ()) if world.processes > 1 and backend.compile in (False, "auto") else ()
    watched = [path for path in watched if next(model.get_submodule(path).parameters(), None) is not None]
    modules = set(map(model.get_submodule, watched))
    calls = {phase: tuple(paths[one] for one in own[0].order if one in modules) for phase, own in traces.items()}
    return replace(layout, units=units, whole_modules=whole, gathering=tuple(watched), calls=calls)


def _woken(trial: Trial, measures: bool) -> tuple[str, ...]:
    """Returns the paths of the parts that are in eval mode only because `from_pretrained` gives them so.

    A part that was built here, or that gets no gradient as a teacher does, was put there by the user.
    """
    model, parts = trial.model, list(left_in_eval_mode(trial.model))
    if measures and as_given(model).training and (doubtful := [part for part in parts if part is not unwrapped(model)]):
        leaves = leaves_of(trial.run(grad=True))
        adapted = {unwrapped(part) for part in model.modules() if is_peft(part)}
        by_the_user = [
            part
            for part in doubtful
            if part not in adapted and not (part.name_or_path and leaves & set(part.parameters()))
        ]
        parts = [part for part in parts if part not in by_the_user]
    return tuple(path for path, module in model.named_modules() if module in parts)
