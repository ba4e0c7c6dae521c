"""A run on text as a folder for `from_pretrained`. It gets its name once transformers has loaded it and agrees."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from trainer.checkpoint.sources import Weights
from trainer.config.schema import ModelConfig
from trainer.config.text import LoraConfig
from trainer.data.targets import Target
from trainer.errors import RunError, UserError
from trainer.models.placeholders import load_all
from trainer.models.weightless import ReadingAsNeeded
from trainer.text.checkpoints import explaining
from trainer.text.preprocessing import TextPreprocessing
from trainer.text.trained import checkpoint_as_run, first_model, trained_model
from trainer.text.writing import merged, write_adapter, write_model
from trainer.utils import first_line, some_of

_LISTING = ".portable-trainer.json"  # names the files of an export, which alone a later one may replace
_TOLERANCES = {"fp32": 1e-3, "bf16": 0.25}  # of the largest score
_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_TEXT = "The first thing to check is that the two agree."


def export_folder(weights: Weights, out: Path, merge: bool, dtype: str) -> dict[str, Any]:
    if weights.modality != "text":
        raise UserError(f"--format hf is for runs on text, and {weights.origin} is not one. Export it as onnx or pt2.")
    recorded, target = TextPreprocessing.of(weights.preprocessing, weights.origin), Target(**weights.target or {})
    is_adapter = bool(recorded.lora.rank) and not merge
    if is_adapter and target.mean:
        raise UserError(f"The adapter of {weights.origin} gives standardised values. Add --merge.")
    earlier = _earlier_files(out)
    model, ids = trained_model(weights, recorded), torch.tensor([recorded.encoder.to_classify([_TEXT])[0].tolist()])
    expected = _scores(model, ids) * torch.tensor(target.std or 1.0) + torch.tensor(target.mean or 0.0)
    model = model if is_adapter else _in_own_units(merged(model), target)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".export-") as around:
            if is_adapter:
                write_adapter(model, recorded, draft := Path(around, "new"))
            else:
                write_model(model, recorded, draft := Path(around, "new"), _TYPES[dtype])
            del model
            difference = (_scores(_loaded(draft, recorded, weights, is_adapter), ids) - expected).abs().max().item()
            if not difference <= _TOLERANCES[dtype] * max(1.0, expected.abs().max().item()):
                raise RunError(
                    f"The exported model's scores differ from the trained one's by {difference:.3g}, "
                    "so nothing is written."
                )
            names = sorted(path.name for path in draft.iterdir())
            _move_in(draft, names, out, earlier)
    except OSError as error:
        raise UserError(f"Cannot write {out}: {first_line(error)}. Give --out another path.") from None
    holds = "adapter" if is_adapter else "merged model" if recorded.lora.rank else "model"
    return {"folder": str(out), "format": "hf", "holds": holds, "files": names, "largest_difference": difference}


def _earlier_files(out: Path) -> list[str]:
    if not out.exists():
        return []
    if not out.is_dir():
        raise UserError(f"--out {out} is a file, and this export is a folder. Give --out another path.")
    ours = json.loads((out / _LISTING).read_bytes()) if (out / _LISTING).is_file() else []
    others = [path.name for path in out.iterdir() if path.name not in ours and not path.name.startswith(".")]
    if others and not ours:
        raise UserError(f"{out} has {some_of(others)}, which no export wrote. Give --out a new folder.")
    return [path.name for path in out.iterdir() if path.name in ours]


def _move_in(draft: Path, names: list[str], out: Path, earlier: list[str]) -> None:
    if taken := [name for name in names if (out / name).exists() and name not in earlier]:
        raise UserError(f"{out} has {some_of(taken)}, which no export wrote. Give --out a new folder.")
    out.mkdir(exist_ok=True)
    (out / _LISTING).write_text(json.dumps(sorted({*names, *earlier})))
    # The config goes first and comes last, so that a kill leaves nothing that loads as a mixture of two exports.
    for name in sorted(earlier, key=lambda name: not name.endswith("config.json")):
        shutil.move(out / name, draft.parent / name)
    for name in sorted(names, key=lambda name: name.endswith("config.json")):
        if (path := draft / name).is_file():
            path.chmod((out / _LISTING).stat().st_mode)  # safetensors makes its files private, whatever the umask
        shutil.move(path, out / name)
    (out / _LISTING).write_text(json.dumps(names))


@torch.no_grad()
def _scores(model: Any, ids: torch.Tensor) -> torch.Tensor:
    with ReadingAsNeeded():
        return model.eval()(input_ids=ids, attention_mask=torch.ones_like(ids)).logits.float()


@torch.no_grad()
def _in_own_units(model: Any, target: Target) -> Any:
    """A regression learns standardised values, and transformers has no place for their scale but the last layer."""
    if target.mean:
        *_, head = (one for one in model.modules() if isinstance(one, torch.nn.Linear))
        if load_all(head).bias is None:
            raise UserError("This model's head has no bias to hold the values' mean. Use it through trainer.load.")
        std = torch.tensor(target.std)
        head.weight.mul_(std[:, None])
        head.bias.mul_(std).add_(torch.tensor(target.mean))
    return model


def _loaded(folder: Path, recorded: TextPreprocessing, weights: Weights, is_adapter: bool) -> Any:
    """transformers and peft read the files. The base's matrices are left in them until the pass needs each."""
    import peft

    if not is_adapter:
        written = checkpoint_as_run(ModelConfig(name=str(folder)))
        return trained_model(written, TextPreprocessing.of(written.preprocessing, str(folder)))
    base = first_model(weights, recorded.model_copy(update={"lora": LoraConfig()}))
    for path in peft.LoraConfig.from_pretrained(str(folder)).modules_to_save or ():
        for _, module in filter(lambda item: item[0].endswith(path), base.named_modules()):
            load_all(module)
    with explaining("peft cannot load the export, so nothing is written"):
        return peft.PeftModel.from_pretrained(base, folder, torch_device="cpu")
