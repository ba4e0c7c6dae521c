"""Text, as a modality."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, cast

import torch
from torch import Tensor, nn

from trainer.backend.hardware import has_fast_bf16
from trainer.checkpoint.format import RunRecord
from trainer.checkpoint.pretrained import Checkpoint, find_checkpoint
from trainer.checkpoint.sources import Weights
from trainer.config import Config
from trainer.config.keys import default_of
from trainer.config.schema import ModelConfig
from trainer.data import Batch, DataModule
from trainer.data.splits.opening import Splits
from trainer.distributed.nodes import on_each_node
from trainer.distributed.world import World
from trainer.errors import UserError
from trainer.modality import Modality, Purpose
from trainer.models.calling import frozen_precision
from trainer.models.casting import cast_as_needed
from trainer.models.hugging_face import pretrained_parts
from trainer.models.placeholders import load_all
from trainer.models.state import state_tensors, weights_sha256
from trainer.redaction import redacted
from trainer.tasks.base import Task
from trainer.tasks.choice import TaskRequest, supervised_task
from trainer.text import inspection
from trainer.text.checkpoints import describe
from trainer.text.encoding import Encoder, context_of, token_limits
from trainer.text.formats import TextFormats
from trainer.text.inputs import inputs_in
from trainer.text.loader import TextLoader
from trainer.text.models import built, check_causal, of_the_base, with_adapter
from trainer.text.module import TextData, text_data
from trainer.text.preprocessing import Base, TextPreprocessing
from trainer.text.reading.forms import texts_in
from trainer.text.scoring import Shortcuts
from trainer.text.shortcuts import has_dropout, proven_shortcuts
from trainer.text.tasks import Preference, Prompts, token_task
from trainer.text.templates import template_named
from trainer.text.trained import checkpoint_as_run, run_as_checkpoint, trained_model
from trainer.utils import log
from trainer.utils.seeding import globals_restored

_MOST_ANSWERING_ON_A_CPU = 600_000_000  # parameters. With more, the report's answers would take many minutes
# By the kind of task, the keys that it has no use for.
_NOT_FOR_TOKENS = (
    *("train.loss", "train.label_smoothing", "train.class_weights", "train.sampling", "train.repeats"),
    *("eval.metrics", "data.labels", "data.folds"),
)
_UNUSED = {
    "language_model": (*_NOT_FOR_TOKENS, "dpo.beta"),
    "preference": (*_NOT_FOR_TOKENS, "text.train_on"),
    "labels": ("train.batch_tokens", "text.train_on", "text.template", "text.shortcuts", "dpo.beta", "data.response"),
}


class Text(Modality):
    """One object serves one run, and keeps the checkpoint that it has found for it."""

    noun, named_by, builds_from_weights = "rows", "text", True

    examine = staticmethod(inspection.examine)
    describe = staticmethod(inspection.describe)

    def __init__(self) -> None:
        self._checkpoint: Checkpoint | None = None
        self._encoding: tuple[Encoder, int] | None = None
        self._digest, self._device, self._is_given = "", torch.device("cpu"), False

    def settled(self, config: Config, model: Any, earlier: RunRecord | None, world: World) -> dict[str, Any]:
        if config.data.stream is True or config.quantize.mode != "float":
            key = "data.stream" if config.data.stream is True else "quantize.mode"
            raise UserError(f"{key} is for images. Remove it.")
        if (config.lora.rank or config.task.kind == "preference") and not (
            config.model.pretrained or config.model.weights
        ):
            raise UserError("LoRA and DPO change a model that has been trained. Set model.pretrained=true.")
        if config.model.quantize_base and (model is not None or not config.lora.rank):
            raise UserError("model.quantize_base freezes model.name, so an adapter must train. Add the config lora.")
        if config.model.quantize_base and (config.backend.shards_weights or config.backend.param_dtype == "bf16"):
            cause = config.backend.strategy if config.backend.shards_weights else "backend.param_dtype=bf16"
            raise UserError(
                f"{cause} cannot hold a base in 4 bits. Use backend/ddp or zero2, or remove model.quantize_base."
            )
        own, self._device, self._is_given = config.model, world.device, model is not None
        if self._is_given:
            if config.lora.rank or not (parts := pretrained_parts(model)):
                raise UserError(
                    "For text, model= takes a transformers model, and no lora keys. Wrap it with peft yourself."
                )
            own = ModelConfig(name=parts[0].name_or_path or own.name)
        elif earlier and not own.revision and earlier.config["model.name"] == own.name:
            own = own.model_copy(update={"revision": earlier.config.get("model.revision")})

        def found(revision: str | None) -> tuple[Checkpoint, str]:
            one = _checkpoint_of(config, own.model_copy(update={"revision": revision}), own.pretrained)
            return one, one.digest if own.pretrained or own.weights else one.config_digest

        # A branch may move between two nodes' downloads, so the first process says which commit it is.
        revision = world.on_main(
            lambda: None if own.weights else find_checkpoint(own.name, own.revision, False).revision
        )
        self._checkpoint, self._digest = on_each_node(world, partial(found, revision))
        if len(set(world.all_gather(self._digest))) > 1:
            raise UserError(f"{own.name} differs between the nodes. Give each the same copy.")
        return {} if self._is_given else {"model.name": own.weights or own.name, "model.revision": revision}

    def _encoder(self, config: Config) -> tuple[Encoder, int]:
        if self._encoding is None:
            description = describe(self._checkpoint or _checkpoint_of(config, config.model, False), config.model.args)
            most, piece = token_limits(description, config.text.max_tokens)
            template = config.text.template and template_named(config.text.template)
            self._encoding = Encoder(description, template, most, config.text.train_on), piece
        return self._encoding

    def formats(self, config: Config, purpose: Purpose, recorded: dict[str, Any] | None = None) -> TextFormats:
        if purpose != "scoring":
            return TextFormats(config.task.kind, partial(self._encoder, config))
        known = self.preprocessor(recorded, "The model")
        return TextFormats(known.kind, lambda: (known.encoder, known.piece_tokens))

    def data_module(self, config: Config, splits: Splits[Any], world: World, model: ModelConfig | None) -> DataModule:
        kind, (encoder, piece), checkpoint = splits.train.task, self._encoder(config), self._checkpoint
        assert checkpoint
        if kind == "preference" and config.task.kind == "auto":
            raise UserError(
                f"{config.data.origin} has pairs. Name the recipe dpo, or sft to train on the chosen answers."
            )
        for key in (key for key in _UNUSED[kind] if attrgetter(key)(config) != default_of(key)):
            raise UserError(
                f"{key} does not apply to {'a classifier' if kind == 'labels' else f'task.kind={kind}'}. Remove it."
            )
        if config.data.mix and (config.train.sampling != "shuffle" or config.train.repeats > 1):
            raise UserError(
                "data.mix says how rows are drawn, so train.sampling and train.repeats do not. Remove them."
            )
        base = Base(
            name=redacted(checkpoint.name),
            revision=checkpoint.revision,
            digest=self._digest,
            is_run=bool(config.model.weights),
        )
        recorded = TextPreprocessing(
            kind=kind,
            base=None if self._is_given else base,
            args=config.model.args,
            lora=config.lora,
            dpo=config.dpo,
            quantize_base=config.model.quantize_base,
            max_tokens=encoder.max_tokens,
            piece_tokens=piece,
            train_on=config.text.train_on,
            template=config.text.template and template_named(config.text.template),
            continues=all(form.startswith("plain text") for cache in splits.train.caches for form in cache.facts.forms),
            joint=splits.train.caches[0].facts.joint,
            files=None if config.lora.rank else encoder.description.packed(),
        )
        return text_data(config, splits, recorded.with_encoder(encoder), world.device)

    def new_model(self, config: Config, data: DataModule, example: Batch) -> nn.Module:
        assert isinstance(data, TextData) and self._checkpoint
        encoder, backend, is_quantized = data.recorded.encoder, config.backend, bool(config.model.quantize_base)
        precision = "bf16" if backend.param_dtype == "bf16" else backend.precision
        # A frozen base that is stored in bf16 stays so. Where the run computes in bf16, so does all of it.
        is_narrow = bool(config.lora.rank) and self._checkpoint.stored_type == torch.bfloat16 and not data.classes
        is_half = is_narrow and (precision == "bf16" or (precision == "auto" and has_fast_bf16(self._device)))
        model, new = built(
            encoder,
            self._checkpoint if config.model.pretrained or config.model.weights else None,
            data.classes,
            data.target.kind if data.target else "multiclass",
            torch.bfloat16 if is_half else torch.float32,
            self._device if is_quantized else None,
        )
        if not data.classes:
            check_causal(model, config.model.name)
        model = with_adapter(model, config.lora, new, bool(data.classes)) if config.lora.rank else model
        if not is_half:
            cast_as_needed(model, torch.bfloat16 if is_narrow else None)
        return model

    def make_task(self, request: TaskRequest, world: World) -> Task:
        data, model = request.data, request.model
        assert isinstance(data, TextData)
        task: Task
        if data.classes:
            task = supervised_task(request)
        elif any(one is not None for one in (request.loss, request.metrics, request.count)):
            raise UserError("A language model's task has its own loss and metrics. For others, pass step=.")
        elif data.recorded.kind == "preference" and not request.trains:
            raise UserError("Preferences are scored against the model that a run began with. Use `trainer eval RUN`.")
        else:
            records = cast("TextLoader", data.val or data.train).records
            is_slow = (
                world.device.type == "cpu" and sum(map(Tensor.numel, model.parameters())) > _MOST_ANSWERING_ON_A_CPU
            )
            prompts = (
                None if is_slow else Prompts.among(records, context_of(data.recorded.description), world.processes > 1)
            )
            shortcuts = world.broadcast(
                self._shortcuts(request.config, data.recorded, model) if world.is_main else None
            )
            assert shortcuts
            task = token_task(data.recorded, model, shortcuts, prompts)
            if isinstance(task, Preference):
                task.keep_reference_scores(len(data.train), data.train.fingerprint())
        entries = data.recorded.description.config.get_text_config().to_dict().items()
        task.may_vary = any(value and ("layerdrop" in name or "expert" in name) for name, value in entries)
        copies = [name for name, _ in task.model.named_parameters() if name.startswith("reference.")]
        task.borrowed = {*copies, *(() if self._is_given else of_the_base(model))}
        if not self._is_given or copies:
            digest = weights_sha256(state_tensors(model)) if self._is_given else self._digest
            task.base_digest = digest[:16]
        return task

    def _shortcuts(self, config: Config, recorded: TextPreprocessing, model: nn.Module) -> Shortcuts:
        if not config.text.shortcuts:
            return Shortcuts()
        draws = has_dropout(model, of_the_adapter_alone=recorded.kind == "preference")
        if not self._is_given and (frozen_precision(model) != "fp32" or config.model.quantize_base):
            # Rounding would hide a difference, so the check is on a twin in fp32, which holds no matrix.
            with globals_restored():
                twin, new = built(recorded.encoder, self._checkpoint)
                model = with_adapter(twin, config.lora, new, False)
        shortcuts, notes = proven_shortcuts(model, draws)
        for note in notes:
            log.info(note)
        return shortcuts

    def preprocessor(self, recorded: Any, origin: str) -> TextPreprocessing:
        return TextPreprocessing.of(recorded, origin)

    def trained_model(self, weights: Weights, named: ModelConfig | None) -> nn.Module:
        return load_all(trained_model(weights, self.preprocessor(weights.preprocessing, weights.origin)))

    def published(self, config: ModelConfig) -> tuple[Weights, dict[str, int]]:
        return checkpoint_as_run(config), {}

    def overridden(self, recorded: dict[str, Any] | None, config: Config, given: Collection[str], origin: str) -> Any:
        known, changes = self.preprocessor(recorded, origin), dict[str, Any]()
        if "model.name" in given and known.base:
            changes["base"] = known.base.model_copy(
                update={"name": config.model.name, "revision": config.model.revision}
            )
        if "text.template" in given:
            changes["template"] = config.text.template and template_named(config.text.template)
        if "text.train_on" in given:
            changes["train_on"] = config.text.train_on
        known = known.model_copy(update=changes)
        if "text.max_tokens" in given:
            most, piece = token_limits(known.description, config.text.max_tokens)
            known = known.model_copy(update={"max_tokens": most, "piece_tokens": piece})
        return known.model_dump()

    def find_inputs(self, given: Any) -> Iterator[tuple[str | None, Any]]:
        return (("\n".join(texts), texts) for texts in inputs_in(given, texts_in, self.reading))

    def prepared(self, sample: Any, preprocessors: Sequence[Any], /) -> list[Tensor]:
        texts = [sample] if isinstance(sample, str) else sample
        return [torch.from_numpy(one.encoder.to_classify(texts)[0]) for one in preprocessors]


def _checkpoint_of(config: Config, model: ModelConfig, with_weights: bool) -> Checkpoint:
    if model.weights:
        return run_as_checkpoint(model.weights, config.data, config.run.retry_seconds)
    if model.name == default_of("model.name"):
        raise UserError(
            "Text needs a model. Set model.name to a checkpoint of transformers, or name a recipe such as sft."
        )
    return find_checkpoint(model.name, model.revision, with_weights)
