"""Models of transformers, from a checkpoint's folder or from its config alone, and their adapters."""

import re
from collections.abc import Collection, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import nn

from trainer.config.text import LoraConfig
from trainer.errors import UserError
from trainer.models.hugging_face import is_peft
from trainer.models.state import own_tensors
from trainer.text.checkpoints import Checkpoint, explaining
from trainer.text.encoding import Encoder
from trainer.utils import some_of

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
) -> tuple[Any, set[str]]:
    """Returns a classifier, or without classes a language model, and the names of its weights that are new.

    Without a checkpoint, all of them are drawn at random.
    """
    import transformers

    config, name = deepcopy(encoder.description.config), checkpoint.name if checkpoint else "the model"
    kind: Any = transformers.AutoModelForSequenceClassification if classes else transformers.AutoModelForCausalLM
    if classes:
        config.id2label, config.label2id = dict(enumerate(classes)), {one: at for at, one in enumerate(classes)}
        config.problem_type = next(name for name, own in LABEL_KINDS.items() if own == label_kind)
        config.get_text_config().pad_token_id = encoder.pad  # a decoder classifies by the last token that is no padding
    elif config.is_encoder_decoder:
        raise UserError(f"{name} is an encoder-decoder, and this task needs a causal language model. Name one.")
    # Fused attention hides its dropout, whose draws the processes that share a micro-batch must agree on.
    settings = {"dtype": dtype, "trust_remote_code": False} | (
        {"attn_implementation": "eager"} if drops_attention(config) else {}
    )
    with explaining(f"transformers cannot build {name} as a {'classifier' if classes else 'causal language model'}"):
        if checkpoint is None:
            model, new = kind.from_config(config, **settings), set()
        else:
            settings |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
            model, found = kind.from_pretrained(checkpoint.folder, config=config, **settings)
            new = {*found["missing_keys"], *(one for one, *_ in found["mismatched_keys"])}
    if lacking := sorted(one for one in new if not classes or _is_of_the_body(model, one)):
        raise UserError(
            f"{name} has no fitting weights for {some_of(lacking)}, which would start at random. Name another "
            "checkpoint, check model.args, or set model.pretrained=false to train all of it anew."
        )
    if not classes:
        model.generation_config = deepcopy(encoder.description.generation or model.generation_config)
        model.generation_config.eos_token_id, model.generation_config.pad_token_id = encoder.stops or None, encoder.pad
    return model.train(), new


def _is_of_the_body(model: Any, name: str) -> bool:
    return name.startswith(f"{model.base_model_prefix}.") and ".pooler." not in name


@torch.no_grad()
def check_causal(model: Any, name: str) -> None:
    """transformers gives BERT a head for the next token too, which would then learn to copy it."""
    was_training, ids = model.training, torch.tensor([[1, 2, 3], [1, 2, 4]], device=model.device)
    first, second = model.eval()(input_ids=ids, use_cache=False).logits.float()
    model.train(was_training)
    if (first - second)[:2].abs().max() > 1e-3 * (first - second)[2].abs().max():
        raise UserError(
            f"{name} looks at later tokens, so it cannot learn to predict them. Name a causal language model."
        )


def with_adapter(model: Any, lora: LoraConfig, new: Collection[str], classifies: bool) -> nn.Module:
    """A classifier's head trains whole, and so do any other weights that are `new`."""
    import peft
    from transformers.pytorch_utils import Conv1D

    assert lora.rank
    targets = (
        lora.targets
        if lora.targets == "all-linear"
        else [lora.targets]
        if isinstance(lora.targets, str)
        else list(lora.targets)
    )
    paths = [path for path, _ in model.named_modules()]
    for target in () if isinstance(targets, str) else targets:
        if not any(f".{path}".endswith(f".{target}") for path in paths):
            layers = dict.fromkeys(
                path.rpartition(".")[2] for path, one in model.named_modules() if isinstance(one, nn.Linear | Conv1D)
            )
            raise UserError(f"lora.targets has {target}, and the model has {some_of(layers, 12)}. Name some of those.")
    heads = (
        {name for name, one in model.named_children() if one is not model.base_model and list(one.parameters())}
        if classifies
        else set()
    )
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
    with explaining("peft cannot adapt this model", "Check lora.targets."):
        return peft.get_peft_model(model, settings).train()


def of_the_base(model: nn.Module) -> set[str]:
    """Returns the names of the parameters that a model with an adapter has from its base."""
    names = dict(model.named_parameters()) if is_peft(model) else {}
    return {name for name in names if ".lora_" not in name and ".modules_to_save." not in name}


def stored_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    borrowed = of_the_base(model)
    return {name: tensor for name, tensor in own_tensors(model).items() if name not in borrowed}
