"""A folder for `from_pretrained`. It gets its files once transformers has loaded them and agrees."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from trainer.data.targets import Target
from trainer.errors import RunError, UserError
from trainer.models.placeholders import load_all
from trainer.utils import first_line, some_of

TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_LISTING = ".portable-trainer.json"  # names the files of an export, which alone a later one may replace
_TOLERANCES = {"fp32": 1e-3, "bf16": 0.25}  # of the largest score


class ExportFolder:
    """Refuses a folder with other people's files before any work is done."""

    def __init__(self, path: Path) -> None:
        self._path, self._earlier, self._names = path, _earlier_files(path), list[str]()

    @contextmanager
    def drafting(self) -> Iterator[Path]:
        """Yields a place to write a folder at. Its files are moved in unless an error is raised."""
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._path.parent, prefix=".export-") as around:
                yield (draft := Path(around, "new"))
                self._names = sorted(path.name for path in draft.iterdir())
                _move_in(draft, self._names, self._path, self._earlier)
        except OSError as error:
            raise UserError(f"Cannot write {self._path}: {first_line(error)}. Give --out another path.") from None

    def facts(self, holds: str, difference: float) -> dict[str, Any]:
        found = {"folder": str(self._path), "format": "hf", "holds": holds}
        return found | {"files": self._names, "largest_difference": difference}


def check_scores(exported: torch.Tensor, trained: torch.Tensor, dtype: str) -> float:
    """Returns their largest difference, and raises if that is more than rounding."""
    difference = (exported - trained).abs().max().item()
    if not difference <= _TOLERANCES[dtype] * max(1.0, trained.abs().max().item()):
        raise RunError(
            f"The exported model's scores differ from the trained one's by {difference:.3g}, so nothing is written."
        )
    return difference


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
def with_own_units(model: Any, target: Target) -> Any:
    """A regression learns standardised values, and transformers has no place for their scale but the last layer."""
    if target.mean:
        *_, head = (one for one in model.modules() if isinstance(one, torch.nn.Linear))
        if load_all(head).bias is None:
            raise UserError("This model's head has no bias to hold the values' mean. Use it through trainer.load.")
        std = torch.tensor(target.std)
        head.weight.mul_(std[:, None])
        head.bias.mul_(std).add_(torch.tensor(target.mean))
    return model
