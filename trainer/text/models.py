"""Models of transformers, from a checkpoint's folder or from its config alone, and their adapters."""

import re
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from copy import deepcopy
from typing import Any

import torch
from torch import nn

from trainer.checkpoint.pretrained import Checkpoint, explaining
from trainer.checkpoint.tensor_files import open_file
from trainer.config.text import LoraConfig
from trainer.errors import UserError
from trainer.models.hugging_face import is_peft
from trainer.models.placeholders import deferring_new_parameters, load_all, settle
from trainer.models.probe import Trial
from trainer.models.state import own_tensors
from trainer.text.encoding import Encoder
from trainer.utils import some_of
from trainer.utils.extras import require
from trainer.utils.seeding import globals_restored

# By transformers' names for them.
LABEL_KINDS = {
    "single_label_classification": "multiclass",
    "multi_label_classification": "multilabel",
    "regression": "regression",
}


def drops_attention(config: Any) -> bool:
    entries = config.get_text_config().to_dict().items()
    return any(re.search("att.*drop", name) and isinstance(value, float) and value > 0 for name, value in entries)


def built(
    encoder: Encoder,
    checkpoint: Checkpoint | None,
    classes: Sequence[str] | None = None,
    label_kind: str = "multiclass",
    dtype: torch.dtype = torch.float32,
    quantized_on: torch.device | None = None,
) -> tuple[Any, set[str]]:
    """Returns a classifier, or without classes a language model, and the names of its weights that are new.

    Its matrices are placeholders with recipes. Without a checkpoint, all its weights are drawn at random.
    With `quantized_on`, it is loaded there, in 4 bits.
    """
    import transformers

    config, name = deepcopy(encoder.description.config), checkpoint.name if checkpoint else "the model"
    kind: Any = transformers.AutoModelForSequenceClassification if classes else transformers.AutoModelForCausalLM
    if getattr(config, "quantization_config", None):
        raise UserError(
            f"{name} is stored quantized. Name its original, and set model.quantize_base=nf4 if it is too large."
        )
    if classes:
        config.id2label, config.label2id = dict(enumerate(classes)), {one: at for at, one in enumerate(classes)}
        config.problem_type = next(name for name, own in LABEL_KINDS.items() if own == label_kind)
        config.get_text_config().pad_token_id = encoder.pad  # a decoder classifies by the last token that is no padding
    elif config.is_encoder_decoder:
        raise UserError(f"{name} is an encoder-decoder, and this task needs a causal language model. Name one.")
    # Fused attention hides its dropout, whose draws the processes that share a micro-batch must agree on.
    settings: dict[str, Any] = {"dtype": dtype} | ({"attn_implementation": "eager"} if drops_attention(config) else {})
    with explaining(f"transformers cannot build {name} as a {'classifier' if classes else 'causal language model'}"):
        with globals_restored() if checkpoint else nullcontext(), deferring_new_parameters():
            model, new = kind.from_config(deepcopy(config), trust_remote_code=False, **settings), set[str]()
        if checkpoint:
            model, new = _loaded(type(model), config, checkpoint, settings | _in_4_bits(quantized_on, dtype))
        settle(model)
    if lacking := sorted(one for one in new if not classes or _is_of_the_body(model, one)):
        raise UserError(
            f"{name} has no fitting weights for {some_of(lacking)}, which would start at random. Name another "
            "checkpoint, check model.args, or set model.pretrained=false to train all of it anew."
        )
    if not classes:
        model.generation_config = deepcopy(encoder.description.generation or model.generation_config)
        model.generation_config.eos_token_id, model.generation_config.pad_token_id = encoder.stops or None, encoder.pad
    return model.train(), new


def _loaded(kind: Any, config: Any, checkpoint: Checkpoint, settings: dict[str, Any]) -> tuple[Any, set[str]]:
    """transformers renames, ties and converts the stored tensors as it always does, and none of them is read for it."""
    if config.__class__ is not kind.config_class:  # the language model within a model of several modalities
        config = config.get_text_config()
    source: dict[str, Any] = {"pretrained_model_name_or_path": checkpoint.folder}
    if checkpoint.weights[0].suffix == ".safetensors" and "quantization_config" not in settings:
        tensors = {name: one for path in checkpoint.weights for name, one in open_file(path)[0].items()}
        source = {"pretrained_model_name_or_path": None, "state_dict": tensors}
    # The hub's kernels are code that is downloaded, and they would not fit sharded weights or `backend.exact`.
    settings = settings | {"use_kernels": False}
    model, found = kind.from_pretrained(
        **source, config=config, output_loading_info=True, ignore_mismatched_sizes=True, **settings
    )
    model.name_or_path = str(checkpoint.folder)
    for layer in model.modules():
        # When it is first evaluated, such a layer in 4 bits would repack its weight into a form that cannot train.
        if getattr(layer, "support_avx512bf16_for_cpu", False):
            layer.support_avx512bf16_for_cpu = False
    return model, {*found["missing_keys"], *(one for one, *_ in found["mismatched_keys"])}


def _in_4_bits(device: torch.device | None, dtype: torch.dtype) -> dict[str, Any]:
    if device is None:
        return {}
    require("model.quantize_base", "bitsandbytes")
    from transformers import BitsAndBytesConfig

    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    return {"quantization_config": settings, "device_map": {"": device}}


def _is_of_the_body(model: Any, name: str) -> bool:
    return name.startswith(f"{model.base_model_prefix}.") and ".pooler." not in name


def check_causal(model: Any, name: str) -> None:
    """transformers gives BERT a head for the next token too, which would then learn to copy it."""
    inputs = {"input_ids": torch.tensor([[1, 2, 3], [1, 2, 4]]), "use_cache": False}
    first, second = Trial(model, inputs).run().logits.float()
    if (first - second)[:2].abs().max() > 1e-3 * (first - second)[2].abs().max():
        raise UserError(
            f"{name} looks at later tokens, so it cannot learn to predict them. Name a causal language model."
        )


def with_adapter(model: Any, lora: LoraConfig, new: Collection[str], classifies: bool) -> nn.Module:
    """A classifier's head trains whole, and so do any other weights that are `new`."""
    import peft
    from transformers.pytorch_utils import Conv1D

    from trainer.text.lora import fuse_adapters

    assert lora.rank
    layers = [path for path, one in model.named_modules() if isinstance(one, nn.Linear | Conv1D | nn.Embedding)]
    targets: Any = [lora.targets] if isinstance(lora.targets, str) else list(lora.targets)
    if lora.targets == "all-linear":
        targets = _all_linear(model)
    for target in () if lora.targets == "all-linear" else targets:
        if not any(f".{path}".endswith(f".{target}") for path in layers):
            names = dict.fromkeys(path.rpartition(".")[2] for path in layers)
            raise UserError(f"lora.targets has {target}, and the model has {some_of(names, 12)}. Name some of those.")
    children = model.named_children() if classifies else ()
    heads = {name for name, one in children if one is not model.base_model and list(one.parameters())}
    settings = peft.LoraConfig(
        task_type="SEQ_CLS" if classifies else "CAUSAL_LM",
        r=lora.rank,
        lora_alpha=2 * lora.rank if lora.alpha == "auto" else lora.alpha,  # type: ignore[arg-type]
        lora_dropout=lora.dropout,
        target_modules=targets,
        modules_to_save=sorted(heads | {name.rpartition(".")[0] for name in new if name.partition(".")[0] not in heads})
        or None,
        fan_in_fan_out=any(isinstance(one, Conv1D) for one in model.modules()),
    )
    for path in settings.modules_to_save or ():  # peft copies them
        load_all(model.get_submodule(path))
    with explaining("peft cannot adapt this model", "Check lora.targets."):
        adapted = peft.get_peft_model(model, settings).train()
    fuse_adapters(adapted)
    return adapted


def _all_linear(model: Any) -> str | list[str]:
    """peft would also adapt experts that are stored as one tensor, and compute a whole copy of them in each pass."""
    if not any(one.ndim == 3 and "expert" in name for name, one in model.named_parameters()):
        return "all-linear"
    prefix = model.base_model_prefix
    return [path for path, one in model.base_model.named_modules(prefix=prefix) if isinstance(one, nn.Linear)]


def of_the_base(model: nn.Module) -> set[str]:
    """Returns the names of the parameters that a model with an adapter has from its base."""
    names = dict(model.named_parameters()) if is_peft(model) else {}
    return {name for name in names if ".lora_" not in name and ".modules_to_save." not in name}


def stored_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    borrowed = of_the_base(model)
    return {name: tensor for name, tensor in own_tensors(model).items() if name not in borrowed}
