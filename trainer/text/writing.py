"""Merging an adapter and writing a checkpoint of transformers, one tensor at a time."""

import json
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer.checkpoint.pretrained import explaining
from trainer.checkpoint.tensor_files import write_file
from trainer.errors import UserError
from trainer.models.hugging_face import is_peft
from trainer.models.placeholders import deferred, standing_for, values_of
from trainer.models.recipes import Computed
from trainer.models.state import own_tensors
from trainer.text.preprocessing import TextPreprocessing

_FILE_BYTES = 5_000_000_000


def merged(model: Any) -> Any:
    """Returns the base, whose matrices now have the adapter in their recipes. One in 4 bits comes back in fp32."""
    if not is_peft(model):
        return model
    from peft.tuners.lora import LoraLayer
    from peft.utils import ModulesToSaveWrapper

    base = model.get_base_model()
    adapted = {one.get_base_layer(): one for one in base.modules() if isinstance(one, LoraLayer)}
    for path, wrapper in [item for item in base.named_modules() if isinstance(item[1], ModulesToSaveWrapper)]:
        base.set_submodule(path, wrapper.modules_to_save["default"])  # unloading would put the untrained one back
    base = model.unload()
    for path, layer in [
        (path, one) for path, one in base.named_modules() if hasattr(getattr(one, "weight", None), "quant_state")
    ]:
        plain = nn.Linear(layer.in_features, layer.out_features, device="meta")
        shape = layer.out_features, layer.in_features
        plain.weight, plain.bias = (
            standing_for(Computed(shape, torch.float32, partial(_dequantized, layer.weight)), False),
            layer.bias,
        )
        base.set_submodule(path, plain)
        adapted |= {plain: adapted.pop(layer)} if layer in adapted else {}
    vars(base.config).pop("quantization_config", None)
    is_tied = base.get_output_embeddings() and base.get_output_embeddings().weight is base.get_input_embeddings().weight
    for layer, adapter in adapted.items():
        weight: Any = layer.weight
        layer.weight = standing_for(Computed(tuple(weight.shape), weight.dtype, partial(_sum, weight, adapter)), False)
    if is_tied and base.get_output_embeddings().weight is not base.get_input_embeddings().weight:
        base.config.tie_word_embeddings = False
    return base


def _sum(weight: Tensor, adapter: Any) -> Tensor:
    return values_of(weight).cpu() + adapter.get_delta_weight("default").cpu()


def _dequantized(weight: Any) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight.data, weight.quant_state).float().cpu()


def write_model(model: Any, recorded: TextPreprocessing, folder: Path, dtype: torch.dtype = torch.float32) -> None:
    """Writes a model with the tokenizer and the template that it was trained with."""
    from transformers.core_model_loading import revert_weight_conversion

    folder.mkdir(parents=True)
    own = {name: deferred(one) for name, one in own_tensors(model).items()}
    with explaining(f"transformers cannot name the tensors for {folder}"):
        # These are the names and shapes of a published checkpoint, which other programs expect.
        tensors = revert_weight_conversion(
            model, {name: one.to(dtype) if one.is_floating_point() else one for name, one in own.items()}
        )
    parts, size = [dict[str, Tensor]()], 0
    for name, tensor in tensors.items():
        if (size := size + tensor.nbytes) > _FILE_BYTES and parts[-1]:
            parts, size = [*parts, {}], tensor.nbytes
        parts[-1][name] = tensor
    names = (
        [f"model-{at:05}-of-{len(parts):05}.safetensors" for at in range(1, len(parts) + 1)]
        if parts[1:]
        else ["model.safetensors"]
    )
    for name, part in zip(names, parts, strict=True):
        write_file(folder / name, part, {"format": "pt"})
    if parts[1:]:
        places = {key: name for name, part in zip(names, parts, strict=True) for key in part}
        index = {"metadata": {"total_size": sum(one.nbytes for one in tensors.values())}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    config = deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], dtype
    _describe(model, recorded, folder, config)


def write_adapter(model: Any, recorded: TextPreprocessing, folder: Path) -> None:
    if not (base := recorded.base) or base.is_run:
        raise UserError("This adapter has a run for its base, which peft cannot load. Add --merge.")
    settings = model.peft_config["default"]
    settings.base_model_name_or_path, settings.revision = base.name, base.revision
    with explaining(f"Cannot write {folder}", "Check that the disk has room."):
        model.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # a form with nothing filled in
        if not model.can_generate() or recorded.args:  # the base's own config has other classes or sizes
            model.get_base_model().config.save_pretrained(folder / "base")
    _describe(model, recorded, folder, None)


def _describe(model: Any, recorded: TextPreprocessing, folder: Path, config: Any) -> None:
    generation = model.generation_config if model.can_generate() else None
    with explaining(f"Cannot write {folder}", "Check that the disk has room."):
        recorded.description._replace(config=config, generation=generation).save(folder)
