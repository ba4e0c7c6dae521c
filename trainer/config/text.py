"""The keys that the text modality owns, and the defaults that it gives to others."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from trainer.config.images import AugmentConfig, ImageKeys
from trainer.config.section import Auto, Count, Fraction, Positive, Section, Text, key

GENERATING = ("language_model", "preference")  # the kinds of task whose model writes text


class TextKeys(Section):
    """These stand in the `data` section, beside the keys that every modality reads."""

    text: Text | tuple[Text, Text] | None = key(
        None, "The column of the texts or conversations, where it is not found. To classify pairs, a list of two"
    )
    prompt: Text | None = key(None, "The same for the prompts")
    response: Text | tuple[Text, Text] | None = key(None, "The same for the answers, or `[chosen, rejected]`")

    @field_validator("text", "prompt", "response", mode="before")
    @classmethod
    def _numbers_as_text(cls, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [str(item) if type(item) is int else item for item in value]
        return str(value) if type(value) is int else value


class TextConfig(Section):
    max_tokens: Auto | Annotated[int, Field(ge=4)] = key(
        "auto", "Longer rows are cut. auto: the model's limit, up to 4,096. Plain text comes in pieces of up to 1,024"
    )
    train_on: Literal["auto", "assistant", "last", "all"] = key(
        "auto", "The turns that train. auto: the assistant's, but not those within a prompt"
    )
    shortcuts: bool = key(True, "Pack the rows and fuse the head with the loss, where the model then computes the same")
    template: Text | None = key(
        None, "A chat template in place of the tokenizer's: Jinja, its file, `simple` or `none`"
    )


class LoraConfig(Section):
    rank: Count | None = key(None, "Turns LoRA on")
    alpha: Auto | Positive = key("auto", "The update is scaled by alpha over the rank. auto: twice the rank")
    dropout: Fraction = key(0.0, "On the adapter's inputs")
    targets: Text | Annotated[tuple[Text, ...], Field(min_length=1)] = key(
        "all-linear", "The layers to adapt, by the ends of their names, such as `[q_proj, v_proj]`"
    )

    @model_validator(mode="after")
    def _has_a_rank(self) -> Self:
        if not self.rank and any(getattr(self, name) != one.default for name, one in type(self).model_fields.items()):
            raise ValueError("LoRA is off: set lora.rank, or name the config lora")
        return self


class DpoConfig(Section):
    beta: Positive = key(0.1, "The higher it is, the nearer the model stays to its reference")


TEXT_KEYS = (
    *(f"data.{name}" for name in TextKeys.model_fields),
    *("text", "lora", "dpo", "model.quantize_base", "train.batch_tokens", "data.mix"),
)
# With their defaults, which a config that was written out in full has for images too.
_OF_TEXT_ALONE = {f"text.{name}": value for name, value in TextConfig()}
_OF_TEXT_ALONE |= dict.fromkeys(("data.text", "data.prompt", "data.response"))
_OF_IMAGES_ALONE = {f"augment.{name}": value for name, value in AugmentConfig()}
_OF_IMAGES_ALONE |= {f"data.{name}": value for name, value in ImageKeys()}
# By the kind of task: the peak learning rate of all weights, and that of an adapter.
_RATES = {"auto": (2e-5, 2e-4), "language_model": (2e-5, 2e-4), "preference": (2e-6, 2e-5)}
_RATES_WITH_LABELS, _RATE_FROM_NOTHING = (1e-4, 5e-4), 6e-4


def names_a_checkpoint(name: Any) -> bool:
    """Tells a folder of transformers, or a name on the hub, from the names of image models."""
    if not isinstance(name, str) or name.startswith("timm/") or ":" in name:
        return False
    return "/" in name or os.path.isfile(os.path.join(name, "config.json"))  # noqa: PTH113, PTH118


def text_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys to add if the config is for text. The schema's own defaults are those of images."""
    kind, modality = str(given.get("task.kind", "auto")), given.get("data.modality", "auto")
    has_image_keys = any(given.get(name, default) != default for name, default in _OF_IMAGES_ALONE.items())
    is_implied = kind in (*GENERATING, "labels") or (names_a_checkpoint(given.get("model.name")) and not has_image_keys)
    is_implied |= any(given.get(name, default) != default for name, default in _OF_TEXT_ALONE.items())
    if not (modality == "text" or (modality == "auto" and is_implied)):
        return {}
    defaults = {"model.pretrained": True, "optim.clip_norm": 1.0, "train.batch_size": 16, "data.stream": False}
    added: dict[str, Any] = {"data.modality": "text"}
    if (name := str(given.get("optim.name", "auto")).lower()) in ("auto", "adamw"):
        rate = _RATES.get(kind, _RATES_WITH_LABELS)[bool(given.get("lora.rank"))]
        is_new = given.get("model.pretrained") is False and not given.get("model.weights")
        defaults |= {"optim.lr": _RATE_FROM_NOTHING if is_new else rate, "optim.decay_bias_and_norm": False}
        added |= {"optim.name": "adamw"} if name == "auto" else {}
    if "train.micro_batch_size" in given and isinstance(micro := given["train.micro_batch_size"], int) and micro > 0:
        defaults["train.batch_size"] = micro * max(1, 16 // micro)
    return added | {name: value for name, value in defaults.items() if name not in given}
