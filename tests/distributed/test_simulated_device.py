"""Where tensors are, and when the host waits, on an accelerator made in Python. It says nothing of CUDA itself."""

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import trainer
from support.groups import Group
from support.nets import Net
from support.runs import config_for, cut_at, difference, summary
from trainer.tracking.reporter import Reporter

if not hasattr(torch._C, "_acc"):
    pytest.skip("needs torch 2.10, for a device in Python", allow_module_level=True)
from support import simulated, steps

AUGMENT = ["augment.color_jitter=0.4", "augment.lighting=0.1", "augment.cutout=3", "augment.erase=0.5"]
AUGMENT += ["augment.mixup=0.4", "augment.cutmix=1", "augment.sizes=[8,12]"]
SHORT = ["train.steps=5", "train.micro_batch_size=8", "log.every_steps=5", "backend.channels_last=false"]
SHORT += ["optim.clip_norm=0.5", "ema.decay=0.9", "log.report=false"]
RECIPES = {
    "augmented": [*AUGMENT, "model.args.awkward=true", "train.class_weights=[1,2,3]"],
    "adamw": ["optim.name=adamw", "optim.lr=0.001", "optim.eps=1e-4", "data.resident_mb=0"],
    "qat": ["quantize.mode=qat", "optim.lr=0.001"],
    "exact": ["backend/exact"],
    "recomputed": ["backend.activation_checkpointing=true"],
}


@pytest.fixture(scope="module")
def groups():
    def install():
        simulated.install_for_deepspeed(simulated.install())

    made = {processes: Group(processes) for processes in (1, 2)}
    for group in made.values():
        group.run(install)
    yield made
    for group in made.values():
        group.close()


def watched(*config):
    """Gives a run's folder, and its waits from step 3, when ZeRO-3 has its trace, up to the log row."""
    marks, advance = {}, Reporter.advance
    Reporter.advance = lambda _, step: marks.update({step: len(simulated.waits)})
    try:
        folder = trainer.fit(*config).dir
    finally:
        Reporter.advance = advance
    return folder, simulated.waits[marks[2] : marks[5]]


def test_the_device_raises_when_devices_mix_and_notes_each_wait(groups):
    def work():
        values, before = torch.arange(4.0).to("sim"), len(simulated.waits)
        with pytest.raises(RuntimeError, match="same device"):
            values + torch.ones(4)
        values[1:3].mul_(2)
        return values.tolist(), bool(values.sum() > 0), len(simulated.waits) - before

    assert groups[1].run(work) == ([0, 2, 4, 3], True, 2)


CASES = [(recipe, "auto", 1) for recipe in RECIPES]
CASES += [("augmented", "zero3", 2), ("adamw", "zero1", 2), ("qat", "zero2", 2), ("exact", "zero3", 2)]


@pytest.mark.parametrize(("recipe", "strategy", "processes"), CASES)
@pytest.mark.slow
def test_a_step_never_waits_and_the_run_is_that_of_the_cpu(groups, pictures, recipe, strategy, processes):
    config = [config_for(pictures), SHORT, RECIPES[recipe]]
    folder, waits = groups[processes].run(lambda: watched(config, f"backend.strategy={strategy}", "run.dir=there"))
    assert waits == [] and summary(folder)["device"] == "sim" and summary(folder)["peak_memory_bytes"] > 0
    assert difference(folder, trainer.fit(config).dir) < 1e-4


def test_distillation_a_resume_and_predictions(groups, pictures):
    teacher = trainer.fit(config_for(pictures), SHORT, "model.name=convnet", "run.dir=teacher").dir
    config = [config_for(pictures), SHORT, f"distill.weights={teacher}"]
    folder, waits = groups[1].run(lambda: watched(config, "run.dir=whole"))
    assert waits == []

    saved = trainer.fit(config, "checkpoint.every_steps=2", "run.dir=saved").dir
    cut_at(2, saved, "resumed")
    assert difference(groups[1].run(lambda: trainer.fit(config, "run.dir=resumed").dir), saved) < 1e-4
    assert difference(folder, saved) < 1e-4

    def predictions(device):
        return [found.top for found in trainer.load(teacher, device=device).predict(f"{pictures}/val")]

    there, here = groups[1].run(lambda: predictions("sim")), predictions("cpu")
    assert [top[0] for top in there] == [(top[0][0], pytest.approx(top[0][1], abs=1e-5)) for top in here]


@pytest.mark.parametrize("layout", ["zero1", "zero2", "zero3", "zero3-offload"])
def test_zero_puts_every_tensor_where_it_belongs(groups, pictures, layout):
    def work():
        model, seen = Net(awkward=True), {}

        def look(optimizer, *_):
            state = [v for own in optimizer.state.values() for v in own.values() if v.ndim]
            weights = [getattr(parameter, "ds_tensor", parameter) for parameter in model.parameters()]
            for name, tensors in {"weights": weights, "buffers": model.buffers(), "state": state}.items():
                seen[name] = {tensor.device.type for tensor in tensors}

        with register_optimizer_step_post_hook(look):
            trainer.fit(config_for(pictures), SHORT, "train.steps=1", f"backend/{layout}", model=model)
        return seen

    place = "cpu" if "offload" in layout else "sim"
    assert groups[2].run(work) == {"weights": {place}, "buffers": {"sim"}, "state": {place}}


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "processes"), [("auto", 1), ("zero3", 2)])
@pytest.mark.parametrize("kind", ["preference", "contrastive", "gan", "two_means"])
def test_a_step_of_your_own_is_that_of_the_cpu(groups, kind, strategy, processes):
    config = [
        steps.CONFIG | {"backend": {"precision": "fp32"}},
        "train.micro_batch_size=2",
        f"backend.strategy={strategy}",
    ]

    def work():
        return trainer.fit(config, **(objects := steps.made(kind)), val_data=objects["train_data"]).dir

    folder = groups[processes].run(work)
    assert summary(folder)["device"] == "sim" and difference(folder, steps.plain_loop(steps.made(kind))[0]) < 2e-6
