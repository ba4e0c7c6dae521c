"""Every kind of task, with folds and the new augmentation, is the same run on any layout."""

from pathlib import Path

import pytest

from support.images import write_table_set
from support.runs import fit_all, summary


@pytest.mark.parametrize(
    ("kind", "strategy"), [("multiclass", "fsdp"), ("multilabel", "zero2"), ("regression", "zero3")]
)
@pytest.mark.slow
def test_folds_have_the_same_bits_and_scores(kind, strategy, tmp_path):
    write_table_set(tmp_path / "set", kind, 38)
    base = {
        "task": {"kind": kind},
        "data": {"source": str(tmp_path / "set"), "folds": 2},
        "augment": {"vflip": True, "rot90": True, "mixup": 0.4, "transform": "torchvision.transforms.v2:RandomInvert"},
        "model": {"name": "support.nets:Net"},
        "train": {"steps": 3, "batch_size": 8, "micro_batch_size": 4},
        "eval": {"tta": True, "metrics": ["auc", "kappa"] if kind == "multiclass" else "auto"},
        "backend": {"exact": True, "precision": "fp32", "device": "cpu"},
    }
    one, two = (
        fit_all(count, tmp_path, base, {"run": more})["run"]
        for count, more in ((1, []), (2, [f"backend.strategy={strategy}"]))
    )
    assert summary(one)["folds"] == summary(two)["folds"] and summary(two)["processes"] == 2
    assert Path(one, "oof.csv").read_text() == Path(two, "oof.csv").read_text()
