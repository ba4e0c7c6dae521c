"""What a run says of itself before its first step."""

from trainer.config import Config
from trainer.config.plan import idle_share
from trainer.config.schema import ModelConfig
from trainer.engine.resolve import RunSpec
from trainer.tracking.choices import Choices
from trainer.utils import log, some_of

_LEAST_STEPS_FOR_THE_DEFAULTS = 1000


def announce(spec: RunSpec, saving: bool = True, choices: Choices | None = None) -> None:
    data, plan, layout, count = spec.data, spec.plan, spec.layout, spec.world.processes
    validated = sum(map(len, data.val_sets.values()))
    classes = f", {len(data.classes)} classes" if data.classes else ""
    if data.classes and data.target and data.target.kind != "multiclass":
        classes = f", {data.target.kind} of {some_of(data.classes)}"
    processes = "1 process" if count == 1 else f"{count} processes"
    log.info(f"data: {len(data.train):,} to train, {validated:,} to validate{classes}; {data.description}")
    for note in data.notes:
        log.info(note)
    where = f"{layout.strategy} on {processes}, {spec.world.device.type}, {layout.precision}"
    trained = sum(one.numel() for one in spec.model.parameters() if one.requires_grad)
    part = f", of which {trained:,} train" if trained < spec.parameters else ""
    log.info(f"model: {spec.parameters:,} parameters{part}; {where}")
    if spec.memory:
        log.info(f"memory: about {spec.memory / 1e9:.1f} GB in each process")
    folder = f", in {spec.config.run.dir}" if saving else ""
    shared = f", shared among {processes}" if plan.sharing else ""
    size = f"{plan.micro_batches} x {plan.micro_batch_size} samples"
    if tokens := spec.config.train.batch_tokens:
        size = f"up to {tokens:,} tokens, in {plan.micro_batches} passes"
    log.info(f"run: {plan.steps:,} steps of {size}{shared}{folder}")
    if choices:
        sentences = [f"{start} {', '.join(settings)}." for start, settings in choices.groups().items()]
        log.info("\n".join(sentences) + " To change one, add it to the command with another value.")
    if saving and plan.steps < _LEAST_STEPS_FOR_THE_DEFAULTS and _has_bare_defaults(spec.config):
        log.warning(
            f"The default model starts from random weights, and under {_LEAST_STEPS_FOR_THE_DEFAULTS:,} "
            f"steps are too few for it to learn much. This run has {plan.steps:,}. "
            "Name a config: `trainer train finetune data.source=...` starts from pretrained weights, "
            "and `trainer train scratch data.source=...` learns in few steps without them."
        )
    if idle := idle_share(plan.passes(count), count):
        uneven = f"{plan.micro_batches} micro-batches do not divide among {processes}"
        if plan.micro_batches < count:
            uneven = f"A micro-batch of this run cannot be shared, and so leaves too little work for {processes}"
        fix = " Use fewer processes, or in a new run a smaller train.micro_batch_size."
        log.warning(f"{uneven}, which stand idle {idle:.0%} of a step.{fix}")


def _has_bare_defaults(config: Config) -> bool:
    return config.model == ModelConfig() and config.optim.name == "sgd"
