"""The whitening layer, the net behind it, and the recipes that use them."""

import numpy as np
import pytest
import torch
from scipy.ndimage import uniform_filter

import trainer
from support.runs import Run, Runs, difference, rows, weights
from trainer import UserError
from trainer.config.schema import ModelConfig
from trainer.vision.models import build_model
from trainer.vision.models.whitening import whitening

RECIPES = ["imagenette-fast", "cifar10-fast", "fashion-mnist-faster", "scratch"]
SHORT = ["data.image_size=16", "train.steps=3", "train.batch_size=16", "train.micro_batch_size=8", "log.report=false"]
SHORT += ["backend.device=cpu", "backend.precision=fp32"]


@pytest.mark.parametrize(("patch", "stride", "components"), [(2, 1, 12), (3, 1, 5), (4, 4, 16)])
def test_the_largest_components_come_out_uncorrelated_at_unit_variance(patch, stride, components):
    pixels = uniform_filter(np.random.default_rng(0).normal(size=(40, 3, 14, 14)), (1, 2, 2, 2)).astype(np.float32)
    layer = whitening(3, patch, stride, components, torch.from_numpy(pixels))
    patches = np.lib.stride_tricks.sliding_window_view(pixels, (3, patch, patch), (1, 2, 3)).reshape(-1, 3 * patch**2)
    positive, negative = layer.weight.flatten(1).numpy().reshape(2, components, -1)
    outputs = patches @ positive.T
    assert np.allclose(outputs.T @ outputs / len(outputs), np.eye(components), atol=0.03)
    largest = np.linalg.svd(patches, compute_uv=False)[:components] / len(patches) ** 0.5
    assert np.allclose(1 / np.linalg.norm(positive, axis=1), largest, rtol=0.02) and np.array_equal(negative, -positive)


def test_blank_images_give_finite_filters():
    assert whitening(1, 2, 1, 4, torch.zeros(3, 1, 5, 5)).weight.isfinite().all()


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 8, 8), (3, 2, 300), (13, 64, 64), (3, 100, 170), (3, 224, 224)])
@pytest.mark.parametrize("args", [{}, {"head": "flat", "depths": [1, 2, 4], "pools": 2}], ids=["mean", "flat"])
def test_it_fits_any_image(shape, args):
    model = build_model(ModelConfig(name="fastnet2", args=args), 5, shape, None, lambda count: torch.randn(4, *shape))
    assert model(torch.randn(2, *shape)).shape == (2, 5)


@pytest.mark.parametrize("args", [{"depths": [1]}, {"head": "max"}, {"patch": 2}, {"patch": 129}, {"components": 0}])
def test_arguments_that_do_not_fit_are_refused(args):
    with pytest.raises(UserError, match="does not fit fastnet2"):
        build_model(ModelConfig(name="fastnet2", args=args), 5, (3, 128, 128), None)


@pytest.fixture(scope="module")
def root(tmp_path_factory, pictures):
    runs = {}
    for name in RECIPES:
        settings = [name, SHORT, f"data.source={pictures}", "checkpoint.every_steps=1"]
        runs[name] = Run(1, settings)
        runs |= {f"{name}-{one}": Run(2, [settings, f"backend/{one}"]) for one in ("zero3", "fsdp")}
    runs["resumed"] = Run(1, settings, ("scratch", 1))
    runs["still"] = Run(1, [settings, "optim.lr=0"])
    return Runs(tmp_path_factory.mktemp("recipes"), [], runs)


@pytest.mark.parametrize("backend", ["zero3", "fsdp"])
@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.slow
def test_a_recipe_is_the_same_run_with_sharded_weights(root, name, backend):
    assert difference(root / name, root / f"{name}-{backend}") < 1e-5


def test_the_whitening_layer_is_never_trained_and_is_stored(root):
    assert difference(root / "scratch", root / "resumed") == 0 and difference(root / "scratch", root / "still") > 0.01
    assert torch.equal(first := weights(root / "scratch")["0.weight"], weights(root / "still")["0.weight"])
    assert torch.equal(trainer.load(root / "scratch").model[0].weight, first)


def test_scratch_picks_its_batch_and_rate_and_a_longer_run_keeps_them(pictures, messages):
    settings = ["scratch", f"data.source={pictures}", "run.dir=run", "log.every_steps=1"]
    result = trainer.fit(settings, "train.epochs=1")
    assert (result.config.train.batch_size, result.summary["steps"]) == (16, 6)
    assert rows("run")[0]["lr"] == pytest.approx(result.config.optim.lr / 2)
    assert trainer.fit(settings, "train.epochs=2").summary["steps"] == 12 and "too few" not in messages.text


def test_bare_defaults_with_few_steps_name_the_two_configs(pictures, messages):
    keys = "model.name=resnet18", "train.batch_size=8", "train.steps=1", "log.report=false"
    trainer.fit(f"data.source={pictures}", keys)
    assert all(words in messages.text for words in ("are too few", "train finetune", "train scratch"))
