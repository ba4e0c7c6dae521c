"""A run of an image classifier of transformers as a folder for `from_pretrained`, with its image processor."""

from pathlib import Path
from typing import Any

import torch

from trainer.checkpoint.pretrained import explaining
from trainer.checkpoint.sources import Weights
from trainer.data.targets import Target
from trainer.errors import RunError, UserError
from trainer.export.hf_folder import TYPES, ExportFolder, check_scores, with_own_units
from trainer.inference.rebuild import rebuild
from trainer.modality import load_modality
from trainer.quantize import RANGES
from trainer.vision.models.processors import processor_for, ramps
from trainer.vision.preprocessing import Preprocessing, resized

_PROBLEMS = {"multiclass": "single_label_classification", "multilabel": "multi_label_classification"}
_MOST_GREY_LEVELS = 2  # by which two libraries' resizes of a smooth image may differ


def export_image_model(weights: Weights, out: Path, dtype: str) -> dict[str, Any]:
    built = weights.model or {}
    if "model_type" not in built.get("args", {}) or not (weights.preprocessing and weights.classes):
        raise UserError(
            f"--format hf is for runs whose model.name is a checkpoint of transformers, and {weights.origin} is not "
            "one. Export it as onnx or pt2."
        )
    if built.get("stem") or f"{RANGES}.low" in weights.tensors:
        raise UserError("transformers has no place for model.stem or for int8 ranges. Export the run as onnx or pt2.")
    own, target = Preprocessing.of(weights.preprocessing, weights.origin), Target(**weights.target or {})
    folder, model = ExportFolder(out), rebuild(weights, load_modality("images"), own.shape, None)
    pixels = own.batch(resized(ramps(), [own]), torch.device("cpu"))
    expected = _scores(model, pixels) * torch.tensor(target.std or 1.0) + torch.tensor(target.mean or 0.0)
    import transformers

    with folder.drafting() as draft:
        _write(with_own_units(model, target).to(TYPES[dtype]), weights.classes, target, own, draft)
        with explaining("transformers cannot load the export, so nothing is written"):
            loaded = transformers.AutoModelForImageClassification.from_pretrained(draft, dtype=torch.float32)
            theirs = transformers.AutoImageProcessor.from_pretrained(draft)(ramps(), return_tensors="pt")
        levels = (theirs["pixel_values"] - pixels).abs().amax((0, 2, 3)) * torch.tensor(own.std) * 255 / own.scale
        if not levels.max() <= _MOST_GREY_LEVELS + 0.01:
            raise RunError("The exported processor prepares images otherwise than the run did, so nothing is written.")
        difference = check_scores(_scores(loaded, pixels), expected, dtype)
    return folder.facts("model", difference)


def _write(model: Any, classes: list[str], target: Target, own: Preprocessing, folder: Path) -> None:
    model.config.id2label = dict(enumerate(classes))
    model.config.label2id = {name: number for number, name in enumerate(classes)}
    model.config.problem_type = _PROBLEMS.get(target.kind, target.kind)
    with explaining("transformers cannot write the export", "Check the disk."):
        processor_for(own).save_pretrained(folder)
        model.save_pretrained(folder)


@torch.no_grad()
def _scores(model: Any, pixels: torch.Tensor) -> torch.Tensor:
    return model.eval()(pixels).logits
