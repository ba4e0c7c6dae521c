"""The promise: the same run on any layout. Every case runs on real processes."""

import pytest
import torch

import trainer
from support.groups import in_group
from support.nets import Net
from support.runs import Run, Runs, config_for, difference, quick_where, summary, untimed_rows, weights

LAYOUTS = {
    "ddp": ["backend/ddp"],
    "zero1": ["backend/zero1"],
    "zero2": ["backend/zero2"],
    "zero3": ["backend/zero3"],
    "zero1-offload": ["backend/zero1", "backend.offload_optimizer=true"],
    "zero2-offload": ["backend/zero2", "backend.offload_optimizer=true"],
    "zero3-offload": ["backend/zero3-offload"],
}
STRATEGIES = ["ddp", "zero1", "zero2", "zero3"]
CLIP = "optim.clip_norm=0.2"
AWKWARD = "model.args.awkward=true"
RECIPES = {
    "plain": [],
    "clipped": [CLIP],
    "awkward": [AWKWARD],
    "awkward-adamw": [AWKWARD, CLIP, "optim.name=adamw", "optim.lr=0.003", "optim.eps=1e-6"],
    "rmsprop": ["optim.name=rmsprop", "optim.lr=0.001", "optim.momentum=0.5", "optim.eps=1e-4"],
    "cropped": ["augment.preset=imagenet", "data.image_size=10", "data.resident_mb=0"],
    # Its widest layer fills more than one of ZeRO's buckets, and ZeRO-3 frees it between uses.
    "wide": [AWKWARD, CLIP, "model.args.hidden=25001"],
    # Larger than what ZeRO-3 fetches ahead. At this rate its depth does not amplify rounding.
    "resnet": ["model.name=resnet18", "data.image_size=40", "train.steps=3", "optim.lr=1e-5", "log.every_steps=3"],
    "two-micro-batches": ["train.micro_batch_size=8"],
    "bf16": [CLIP, "backend.precision=bf16"],
    "fp16": [CLIP, "backend.precision=fp16"],
    "skipping": ["model.name=support.nets:Skipping"],
}
EXACT = [(recipe, layout) for recipe in ("plain", "clipped", "awkward") for layout in LAYOUTS]
EXACT += [(recipe, layout) for recipe in ("awkward-adamw", "rmsprop", "two-micro-batches") for layout in STRATEGIES]
EXACT += [("wide", layout) for layout in LAYOUTS]
EXACT += [("resnet", "zero3"), ("cropped", "zero2"), ("skipping", "ddp"), ("skipping", "zero2")]
MIXED = [(recipe, layout) for recipe in ("bf16", "fp16") for layout in [*STRATEGIES, "zero3-offload"]]
UNEVEN = [("awkward-adamw", layout) for layout in STRATEGIES]


def is_quick(recipe, layout):
    return recipe in ("plain", "awkward-adamw", "skipping") or (recipe, layout) == ("wide", "zero3")


def runs_on(processes, root, pictures, pairs):
    cases = {f"{recipe}-{layout}": Run(processes, RECIPES[recipe] + LAYOUTS[layout]) for recipe, layout in pairs}
    return Runs(root, config_for(pictures), cases)


@pytest.fixture(scope="module")
def alone(tmp_path_factory, pictures):
    cases = {name: Run(1, settings) for name, settings in (RECIPES | {"start": [AWKWARD, "optim.lr=0"]}).items()}
    return Runs(tmp_path_factory.mktemp("alone"), config_for(pictures), cases)


@pytest.fixture(scope="module")
def on_two(tmp_path_factory, pictures):
    return runs_on(2, tmp_path_factory.mktemp("two"), pictures, EXACT + MIXED)


@pytest.fixture(scope="module")
def on_three(tmp_path_factory, pictures):
    return runs_on(3, tmp_path_factory.mktemp("three"), pictures, UNEVEN)


@pytest.mark.parametrize(("recipe", "layout"), quick_where(is_quick, EXACT))
def test_two_processes_end_where_one_does(alone, on_two, recipe, layout):
    folder = on_two / f"{recipe}-{layout}"
    assert difference(alone / recipe, folder) < 1e-5
    assert (summary(folder)["strategy"], summary(folder)["processes"]) == (layout.partition("-")[0], 2)
    assert untimed_rows(folder) == [pytest.approx(row, abs=1e-5) for row in untimed_rows(alone / recipe)]


@pytest.mark.parametrize(("recipe", "layout"), UNEVEN)
@pytest.mark.slow
def test_four_micro_batches_on_three_processes_end_where_one_does(alone, on_three, recipe, layout):
    folder = on_three / f"{recipe}-{layout}"
    assert difference(alone / recipe, folder) < 1e-5
    assert summary(folder)["train_loss"] == pytest.approx(summary(alone / recipe)["train_loss"], abs=1e-5)


def test_the_recipes_differ_by_far_more_than_the_tolerance(alone):
    for recipe in ("clipped", "rmsprop", "cropped", "two-micro-batches"):
        assert difference(alone / "plain", alone / recipe) > 1e-2


@pytest.mark.parametrize(("precision", "layout"), quick_where(lambda _, layout: layout in ("ddp", "zero2"), MIXED))
def test_mixed_precision_follows_one_process_and_keeps_fp32_weights(alone, on_two, precision, layout):
    folder = on_two / f"{precision}-{layout}"
    assert summary(folder)["precision"] == precision
    assert difference(alone / precision, folder) < 2e-3
    assert 1e-5 < difference(alone / "clipped", folder) < 2e-2
    assert {value.dtype for value in weights(folder).values()} == {torch.float32, torch.int64}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
def test_unused_and_frozen_parts_stay_exactly_as_they_were(alone, on_two, layout):
    start, end = weights(alone / "start"), weights(on_two / f"awkward-{layout}")
    fixed = [name for name in start if name.startswith(("unused.", "extra.0.", "mask", "constant"))]
    assert len(fixed) == 16
    for name in fixed:
        assert torch.equal(start[name], end[name]), name
    assert not torch.equal(start["extra.1.weight"], end["extra.1.weight"])
    assert end["features.1.num_batches_tracked"] == 20


@pytest.mark.parametrize(
    "change", [["data.workers=2", "data.resident_mb=0"], ["eval.every_steps=1"], ["log.every_steps=1"]], ids=str
)
def test_one_layout_is_bit_identical_whatever_only_changes_speed(alone, pictures, change):
    assert difference(alone / "plain", trainer.fit(config_for(pictures), *change).dir) == 0


def test_another_seed_is_another_run(alone, pictures):
    assert difference(alone / "plain", trainer.fit(config_for(pictures), "seed=1").dir) > 1e-2


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero_runs_on_one_process_without_a_launcher(alone, pictures, stage):
    result = trainer.fit(config_for(pictures), CLIP, f"backend/zero{stage}")
    assert result.summary["strategy"] == f"zero{stage}"
    assert difference(alone / "clipped", result.dir) < 1e-5


def held_by_each_process(config, strategy):
    """The shares of the weights, gradients and optimizer state that a process holds, seen through torch's own hooks."""
    model = Net(hidden=5000)
    size = sum(parameter.numel() for parameter in model.parameters())
    held = {"gradients": 0}

    def after_update(optimizer, *_):
        held["optimizer"] = sum(state["momentum_buffer"].numel() for state in optimizer.state.values()) / size
        held["weights"] = sum(p.numel() or p.ds_tensor.numel() for p in model.parameters()) / size

    def loss(logits, labels):
        gradients = sum(p.grad.numel() for p in model.parameters() if p.grad is not None) / size
        held["gradients"] = max(held["gradients"], gradients)
        return torch.nn.functional.cross_entropy(logits, labels)

    from torch.optim.optimizer import register_optimizer_step_post_hook

    hook = register_optimizer_step_post_hook(after_update)
    trainer.fit(config, "train.steps=2", "train.label_smoothing=0", f"backend/{strategy}", model=model, loss=loss)
    hook.remove()
    everyone = [None, None]
    torch.distributed.all_gather_object(everyone, held)
    return everyone


def test_the_state_really_is_sharded(pictures):
    held = in_group(
        2, lambda: {strategy: held_by_each_process(config_for(pictures), strategy) for strategy in STRATEGIES}
    )
    for strategy, (optimizer, whole_gradients, parameters) in {
        "ddp": (1, True, 1),
        "zero1": (0.5, True, 1),
        "zero2": (0.5, False, 1),
        "zero3": (0.5, False, 0.5),
    }.items():
        for process in held[strategy]:
            assert process["optimizer"] == pytest.approx(optimizer, abs=0.01), strategy
            assert process["weights"] == pytest.approx(parameters, abs=0.01), strategy
            assert process["gradients"] == 1 if whole_gradients else process["gradients"] < 0.51, strategy
