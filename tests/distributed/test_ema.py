"""The moving average of the weights, and the promise with everything else that modern recipes use."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import trainer
from support.runs import Run, Runs, config_for, difference, summary, untimed_rows

DECAY, STEPS, CUT = 0.8, 8, 3
# Some weights are large enough for ZeRO-3 to free them between uses, and some are frozen, tied or unused.
EMA = [f"ema.decay={DECAY}", f"train.steps={STEPS}", "checkpoint.every_steps=1", "checkpoint.keep=99"]
EMA += ["model.args.awkward=true", "model.args.hidden=2501", "eval.every_steps=2"]
MODERN = ["ema.decay=0.9", "ema.warmup=true", "augment.policy=randaugment", "augment.mixup=0.4", "augment.cutmix=1"]
MODERN += ["augment.color_jitter=0.3", "augment.lighting=0.1", "augment.erase=0.3", "augment.sizes=[8,12]"]
DARTS = ["model.name=darts", "model.args={channels: 2, cells: 3, nodes: 1}", "train.steps=2", "optim.architecture_lr=1"]
LAYOUTS = {"ddp": "backend/ddp", "zero2": "backend/zero2", "zero3": "backend/zero3-offload"}


def averaged(folder):
    return load_file(Path(folder) / "model-ema.safetensors")


def saved_at(folder, step):
    files = Path(folder, f"checkpoints/step-{step:08}").glob("model-*")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


@pytest.fixture(scope="module")
def root(tmp_path_factory, pictures):
    runs = {
        "single": Run(1, EMA),
        "start": Run(1, [EMA, "optim.lr=0", "train.steps=1"]),
        "single-then-zero3": Run(2, [EMA, "backend/zero3"], resumes=("single", CUT)),
        "zero3-then-single": Run(1, EMA, resumes=("zero3", CUT)),
        "zero3-without": Run(2, [EMA, "ema.decay=null", LAYOUTS["zero3"]]),
        "modern": Run(1, MODERN),
        "modern-ddp": Run(2, [MODERN, "data.workers=1"]),
        "modern-zero3": Run(2, [MODERN, "backend/zero3"]),
        "darts": Run(1, DARTS),
        "darts-zero3": Run(2, [DARTS, "backend/zero3"]),
    }
    for name, layout in LAYOUTS.items():
        runs |= {name: Run(2, [EMA, layout]), f"{name}-resumed": Run(2, [EMA, layout], resumes=(name, CUT))}
    return Runs(tmp_path_factory.mktemp("ema"), config_for(pictures), runs)


@pytest.mark.parametrize("name", ["single", *LAYOUTS, "zero3-resumed", "single-then-zero3", "zero3-then-single"])
@pytest.mark.slow
def test_the_average_equals_a_hand_calculation(root, name):
    expected = saved_at(root / "start", 1)  # at a rate of 0, only the statistics have moved
    for key, value in expected.items():
        expected[key] = value.double() if "running_" not in key else torch.full_like(value, "var" in key).double()
    for step in range(1, STEPS + 1):
        for key, value in saved_at(root / name, step).items():
            is_averaged = value.is_floating_point() and value.isfinite().all()
            expected[key] = DECAY * expected[key] + (1 - DECAY) * value if is_averaged else value
    expected["extra.3.weight"] = expected["extra.1.weight"]
    assert difference(expected, averaged(root / name)) < 1e-6 < 1e-2 < difference(expected, root / name)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_resume_on_the_same_layout_is_bit_identical(root, name):
    assert difference(averaged(root / name), averaged(root / f"{name}-resumed")) == 0
    assert untimed_rows(root / name) == untimed_rows(root / f"{name}-resumed")


def test_the_average_is_what_gets_evaluated_and_changes_no_weight(root, pictures):
    file = root / "zero3" / "model-ema.safetensors"
    frozen = ["ema.decay=null", "optim.lr=0", "train.steps=1", "model.freeze=backbone"]
    scored = trainer.fit(config_for(pictures), EMA, frozen, f"model.weights={file}").summary
    logged = summary(root / "zero3")
    assert logged["val_ema_loss"] == pytest.approx(scored["val_loss"], abs=1e-6) != logged["val_loss"]
    assert difference(root / "zero3", root / "zero3-without") == 0


@pytest.mark.parametrize("layout", ["ddp", "zero3"])
def test_mixup_randaugment_and_ema_give_the_same_run_on_two_processes(root, layout):
    one, two = root / "modern", root / f"modern-{layout}"
    assert difference(one, two) < 1e-5 and difference(averaged(one), averaged(two)) < 1e-5
    assert untimed_rows(one) == [pytest.approx(row, abs=1e-5) for row in untimed_rows(two)]


def test_a_supernet_is_the_same_under_zero3(root):
    assert difference(root / "darts", root / "darts-zero3") < 1e-5
    assert summary(root / "darts")["cell"] == summary(root / "darts-zero3")["cell"]


def test_a_warm_up_and_an_interval(pictures):
    settings = [*EMA, "ema.every_steps=4", "ema.warmup=true", "checkpoint.best=val_ema/loss"]
    run = trainer.fit(config_for(pictures), settings)
    start = trainer.fit(config_for(pictures), EMA, "optim.lr=0", "train.steps=1")
    first, middle, last = (saved_at(*place)["head.0.weight"] for place in ((start.dir, 1), (run.dir, 4), (run.dir, 8)))
    expected = 3 / 12 * (2 / 11 * first + 9 / 11 * middle) + 9 / 12 * last
    assert torch.allclose(averaged(run.dir)["head.0.weight"], expected, atol=1e-7)
    assert (run.summary["best"]["metric"], run.summary["best"]["mode"]) == ("val_ema/loss", "min")
