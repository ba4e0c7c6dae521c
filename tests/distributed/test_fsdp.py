"""FSDP2 inside the promise and the checkpoints, and models that only the first process builds."""

import itertools
import os

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import trainer
from support.groups import in_group
from support.nets import Net, Tangled
from support.runs import Run, Runs, config_for, difference, fit_all, summary, untimed_rows, weights
from trainer.backend.fsdp_units import find_units
from trainer.commands.profile import profile
from trainer.models.probe import Trial

SAVING = ["checkpoint.every_steps=7", "checkpoint.keep=9"]
CLIP, AWKWARD = "optim.clip_norm=0.2", "model.args.awkward=true"
TANGLED = ["model.name=support.nets:Tangled", "optim.lr=0.02", "train.steps=3", "train.micro_batch_size=8", CLIP]
RECIPES = {
    "sgd": [AWKWARD, *SAVING],
    "adamw": [AWKWARD, CLIP, "optim.name=adamw", "optim.lr=0.003", "optim.eps=1e-6", "ema.decay=0.8", *SAVING],
    "adagrad": ["optim.name=adagrad", "optim.lr=0.01", "optim.eps=1e-4", "train.steps=4"],
    "tangled": [*TANGLED, "ema.decay=0.8", "checkpoint.every_steps=2"],
    "bf16": [CLIP, "backend.precision=bf16", "train.steps=8"],
    "fp16": [CLIP, "backend.precision=fp16", "train.steps=8"],
}
RESUMES = [("sgd", "fsdp", "fsdp"), ("adamw", "fsdp", "fsdp"), ("adamw", "single", "fsdp"), ("adamw", "fsdp", "zero3")]
RESUMES += [("tangled", "single", "fsdp"), ("tangled", "fsdp", "zero3"), ("adamw", "fsdp", "single")]


@pytest.fixture(scope="module")
def root(tmp_path_factory, pictures):
    def run(recipe, layout, resumes=None):
        return (
            Run(1, RECIPES[recipe], resumes)
            if layout == "single"
            else Run(2, [RECIPES[recipe], f"backend/{layout}"], resumes)
        )

    runs = {f"{recipe}-{layout}": run(recipe, layout) for recipe in RECIPES for layout in ("single", "fsdp")}
    runs["tangled-gathered"] = Run(2, [RECIPES["tangled"], "backend/fsdp", "backend.keep_gathered=true"])
    for recipe, writer, reader in RESUMES:
        runs[f"{recipe}-{writer}-{reader}"] = run(
            recipe, reader, (f"{recipe}-{writer}", 2 if recipe == "tangled" else 7)
        )
    return Runs(tmp_path_factory.mktemp("fsdp"), config_for(pictures), runs)


@pytest.mark.parametrize("name", ["sgd-fsdp", "adamw-fsdp", "adagrad-fsdp", "tangled-fsdp", "tangled-gathered"])
def test_two_processes_end_where_one_does(root, name):
    alone = root / f"{name.partition('-')[0]}-single"
    assert (summary(root / name)["strategy"], summary(root / name)["processes"]) == ("fsdp", 2)
    assert difference(alone, root / name) < 1e-5
    assert untimed_rows(root / name) == [pytest.approx(row, abs=1e-5) for row in untimed_rows(alone)]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_one_process(root, precision):
    assert 0 < difference(root / f"{precision}-single", root / f"{precision}-fsdp") < 2e-3
    assert {value.dtype for value in weights(root / f"{precision}-fsdp").values()} == {torch.float32, torch.int64}


@pytest.mark.parametrize(("recipe", "writer", "reader"), RESUMES)
@pytest.mark.slow
def test_checkpoints_travel_to_and_from_fsdp(root, recipe, writer, reader):
    resumed, unbroken = root / f"{recipe}-{writer}-{reader}", root / f"{recipe}-{writer}"
    assert difference(unbroken, resumed) <= (0 if writer == reader else 1e-5)
    if recipe != "sgd":
        assert difference(*(load_file(run / "model-ema.safetensors") for run in (unbroken, resumed))) < 1e-5


@pytest.mark.parametrize("layout", ["fsdp", "zero3"])
@pytest.mark.slow
def test_the_first_process_builds_a_large_model_and_each_gets_it_back_also_from_a_finished_run(root, pictures, layout):
    alone = root / "tangled-single"

    def work():
        for _ in ("trained", "finished"):
            model = trainer.fit(config_for(pictures), RECIPES["tangled"], f"backend/{layout}", "run.dir=run").model
            assert (model.builder == os.getpid(), type(model)) == (os.environ["RANK"] == "0", Tangled)
            assert difference(model.state_dict(), alone) < 1e-5

    in_group(2, work)


def test_a_model_that_was_passed_in_comes_back_plain_and_trains_again(pictures):
    def work():
        own = Net(awkward=True)
        for name in ("first", "second"):
            trainer.fit(config_for(pictures), "backend/fsdp", "train.steps=2", f"run.dir={name}", model=own)
        assert difference(own.state_dict(), "second") == 0 and own.extra[1].weight is own.extra[3].weight
        assert not any(module._forward_hooks or module._forward_pre_hooks for module in own.modules())

    in_group(2, work)


def test_the_profile_sees_its_communication(pictures):
    found = in_group(2, lambda: profile(trainer.load_config(config_for(pictures), "backend/fsdp"), 1, 2, None))
    assert found["phases"]["communication"]["min_ms"] > 0


def test_four_micro_batches_on_three_processes(root, pictures, tmp_path):
    folders = fit_all(3, tmp_path, config_for(pictures), {"uneven": [*RECIPES["adamw"], "backend/fsdp"]})
    assert difference(root / "adamw-single", folders["uneven"]) < 1e-5


def test_a_unit_is_a_module_whose_weights_only_it_uses():
    units = find_units(Trial(Tangled(3), torch.rand(2, 3, 12, 12)))
    assert set(units) == {"attention", "viewed", "overwriting.1", "tied", ""} and units[-1] == ""


@pytest.mark.parametrize(("width", "inner", "layers"), [(16, 44, 16), (32, 112, 32), (64, 224, 80)])
def test_no_unit_collects_the_small_parts_of_many_layers(monkeypatch, width, inner, layers):
    monkeypatch.setattr("trainer.backend.fsdp_units._LEAST_SIZE", 64)

    def linears(*sizes):
        return nn.Sequential(*(nn.Linear(*pair) for pair in itertools.pairwise(sizes)))

    blocks = [nn.Sequential(linears(width, width, width), linears(width, inner, width)) for _ in range(layers)]
    model, inputs = nn.Sequential(*blocks), torch.rand(2, width)
    left, sizes = set(model.parameters()), []
    for unit in find_units(Trial(model, inputs)):
        own = left & set(model.get_submodule(unit).parameters())
        left, sizes = left - own, [*sizes, sum(map(torch.numel, own))]
    assert max(sizes) <= sum(sizes) / 16


@pytest.mark.parametrize(("settings", "message"), [(["backend.sync_batchnorm=true"], "sync_batchnorm needs CUDA")])
def test_what_cannot_work_is_refused(pictures, settings, message):
    with pytest.raises(trainer.UserError, match=message):
        trainer.fit(config_for(pictures), settings)


def test_synchronising_changes_every_batchnorm_and_then_undoes_that():
    import timm

    from trainer.backend.sync_batchnorm import synchronised

    model, images = timm.create_model("test_efficientnet").eval(), torch.rand(4, 3, 32, 32)
    kinds, expected = [type(module) for module in model.modules()], model(images)
    with synchronised(model):
        norms = [module for module in model.modules() if hasattr(module, "running_mean")]
        assert norms and all(isinstance(module, torch.nn.SyncBatchNorm) for module in norms)
        assert torch.allclose(model(images), expected)  # so the fused activations are still there
    assert [type(module) for module in model.modules()] == kinds
