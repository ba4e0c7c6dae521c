"""Where tensors are, and when the host waits, on an accelerator made in Python. It says nothing of CUDA itself."""

import pickle
from collections import UserDict
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import trainer
from support.groups import Group
from support.nets import Net
from support.runs import config_for, cut_at, difference, summary
from trainer.backend.exact.kernels import deterministic_kernels
from trainer.tracking.reporter import Reporter
from trainer.utils.pickling import dumps

if not hasattr(torch._C, "_acc"):
    pytest.skip("needs torch 2.10, for a device in Python", allow_module_level=True)
from support import simulated, steps, text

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
    # An optimizer that is not fused cannot skip a step by itself, so the host reads the verdict.
    assert [one.partition(":")[0] for one in waits] == ["guard.py"] * 3 * (recipe == "exact")
    assert summary(folder)["device"] == "sim" and summary(folder)["peak_memory_bytes"] > 0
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


@pytest.mark.parametrize("recipe", ["sft", "dpo lora"])
def test_a_language_model_takes_its_steps_without_a_wait_and_they_are_those_of_the_cpu(groups, recipe):
    named = [f"model.name={text.checkpoint('tiny')}", f"data.source={text.write_rows('a.jsonl', text.pairs(60))}"]
    config = [*recipe.split(), *named, "train.steps=5", "log.every_steps=5", "optim.name=sgd", "backend.precision=fp32"]
    folder, waits = groups[1].run(lambda: watched(config, "run.dir=there"))
    assert waits == [] and difference(folder, trainer.fit(config).dir) < 1e-5


class Boxes:
    def __init__(self, corners):
        self.corners = corners

    def to(self, device):
        return Boxes(self.corners.to(device))


class OnlyOnTheDevice(nn.Module):
    """It takes the batches of a detector and of an RNN, and has a kernel that the host lacks."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 3)

    def forward(self, packed, labels, boxes):
        assert packed.data.device.type == "sim" and packed.batch_sizes.is_cpu
        return self.linear(packed.data + labels["areas"] + boxes.corners)


def _collated(samples):
    values = torch.stack([one for one, _ in samples])
    inputs = nn.utils.rnn.pack_sequence(list(values[:, None])), UserDict(areas=values), Boxes(values)
    return inputs, torch.tensor([label for _, label in samples])


def test_set_up_runs_on_the_device_with_all_that_a_batch_and_a_loss_hold(groups):
    def work():
        samples, model = [(torch.randn(2), at % 3) for at in range(16)], OnlyOnTheDevice()
        loss = partial(nn.functional.cross_entropy, weight=torch.tensor([1.0, 2, 3]))
        objects = {"model": model, "train_data": samples, "val_data": samples, "collate": _collated, "loss": loss}
        found = trainer.fit("train.steps=2", "train.batch_size=8", "backend/exact", "optim.name=adagrad", **objects)
        return found.summary["val_loss"] > 0, model.linear.weight.device.type

    assert groups[1].run(work) == (True, "cpu")


def test_a_regression_runs_on_the_device(groups):
    np.savez(
        "values.npz",
        images=np.random.default_rng(0).integers(0, 255, (40, 8, 8), np.uint8),
        labels=np.linspace(0.1, 9, 40),
    )
    config = "data.source=values.npz", "model.name=mlp", "train.steps=2", "train.batch_size=8", "optim.lr=0.001"
    assert difference(groups[1].run(lambda: trainer.fit(config, "run.dir=there").dir), trainer.fit(config).dir) < 1e-5


def test_other_processes_are_sent_a_model_on_the_host(groups):
    def work():
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2)).to("sim")
        model[2].weight = model[0].weight
        sent = pickle.loads(dumps(model))
        return (
            {one.device.type for one in sent.state_dict().values()},
            sent[2].weight is sent[0].weight,
            sent[0].weight.requires_grad,
        )

    assert groups[1].run(work) == ({"cpu"}, True, True)


def test_the_stand_ins_for_kernels_that_cannot_repeat_give_the_hosts_values(groups):
    def values(device):
        torch.manual_seed(0)
        maps, functional = torch.randn(2, 3, 5, 5, requires_grad=True), nn.functional
        own, grid, labels = maps.to(device), torch.rand(2, 4, 4, 2).to(device), torch.randint(3, (2, 5, 5)).to(device)
        found = [
            functional.adaptive_avg_pool2d(own, 2),
            functional.adaptive_avg_pool2d(own, (1, 1)),
            functional.adaptive_max_pool2d(own, 3),
        ]
        found += [
            functional.grid_sample(own, grid, align_corners=False),
            functional.cross_entropy(own, labels, reduction="none"),
        ]
        found.append(
            functional.ctc_loss(
                own[..., 0].permute(2, 0, 1).log_softmax(2), torch.tensor([[1, 2], [2, 1]]).to(device), [5, 5], [2, 2]
            )
        )
        sum(one.square().sum() for one in found).backward()
        return torch.cat([one.flatten().cpu() for one in (*found, maps.grad)]).detach()

    def work():
        with deterministic_kernels():
            return values("sim")

    assert torch.allclose(groups[1].run(work), values("cpu"), atol=1e-5)
