"""What makes a large model fit: activation checkpointing, bf16 weights, hybrid sharding, and saves that are shared."""

import json
import os
import random
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torchvision
from safetensors.torch import load_file
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import trainer
from support.groups import in_group
from support.nets import Net
from support.runs import Run, Runs, config_for, cut_at, difference, rows, summary, weights
from trainer.backend import fsdp
from trainer.backend.zero import setup as zero_setup
from trainer.checkpoint import writer
from trainer.models.activation_checkpointing import checkpointing
from trainer.models.blocks import find_blocks
from trainer.models.probe import Trial
from trainer.storage.local import LocalStore
from trainer.utils.patching import replaced

BASE = ["model.args.awkward=true", "optim.clip_norm=0.2", "ema.decay=0.8", "train.steps=6", "checkpoint.every_steps=3"]
RECOMPUTED, HALF = "backend.activation_checkpointing=true", ["backend/bf16", "backend.param_dtype=bf16"]
SHARDED = ["zero1", "zero2", "zero3", "fsdp"]
HYBRID = ["backend/fsdp", "backend.shard_size=2"]


@pytest.fixture(scope="module")
def root(tmp_path_factory, pictures):
    runs = {"single": Run(1, []), "autocast": Run(1, ["backend/bf16"]), "still": Run(1, ["optim.lr=0"])}
    runs |= {"hybrid": Run(4, HYBRID), "to-hybrid": Run(4, HYBRID, ("single", 3))}
    runs |= {"from-hybrid": Run(1, [], ("hybrid", 3)), "recomputed-auto": Run(1, [RECOMPUTED])}
    for name in ("ddp", *SHARDED):
        layout = f"backend/{name}"
        runs[f"recomputed-{name}"] = Run(2, [layout, RECOMPUTED])
        runs[f"traffic-{name}"] = Run(2, [layout, "backend.reduce_dtype=bf16"])
        runs[f"half-{name}"], runs[f"still-{name}"] = Run(2, [layout, HALF]), Run(2, [layout, HALF, "optim.lr=0"])
        runs[f"half-{name}-resumed"] = Run(2, [layout, HALF], (f"half-{name}", 3))
    runs["round-robin"] = Run(2, ["backend/zero2", "backend.zero_options.round_robin_gradients=true"])
    runs["from-round-robin"] = Run(1, [], ("round-robin", 3))
    runs["half-to-single"] = Run(1, ["backend/bf16"], ("half-zero3", 3))
    return Runs(tmp_path_factory.mktemp("large"), [config_for(pictures), BASE], runs)


def average(folder):
    return load_file(folder / "model-ema.safetensors")


@pytest.mark.parametrize("strategy", ["auto", "ddp", *SHARDED])
@pytest.mark.slow
def test_activation_checkpointing_leaves_the_run_as_it_was(root, strategy):
    assert difference(root / "single", root / f"recomputed-{strategy}") <= (0 if strategy == "auto" else 1e-5)


class Restless(nn.Module):
    """All that a second run could get wrong: statistics, power iteration, and draws from each generator."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)), nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh()
        )

    def forward(self, values):
        return values + self.layers(values * random.random())


def kept_and_gradients(model, inputs):
    kept = {}

    def note(tensor):
        if not isinstance(tensor._base if tensor._base is not None else tensor, nn.Parameter):
            kept[tensor.data_ptr()] = tensor.nbytes
        return tensor

    torch.manual_seed(0), random.seed(0)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = model(inputs).square().sum()
    loss.backward()
    return sum(kept.values()), dict(model.state_dict()) | {name: p.grad for name, p in model.named_parameters()}


MODELS = {
    "restless": (lambda: nn.Sequential(*(Restless() for _ in range(16))), (64, 8)),
    "flat": (lambda: nn.Sequential(*(m for _ in range(16) for m in (nn.Linear(8, 8), nn.ReLU(True)))), (64, 8)),
    "resnet": (torchvision.models.resnet18, (2, 3, 64, 64)),
    "densenet": (lambda: torchvision.models.DenseNet(4, (3, 3), 8), (2, 3, 32, 32)),
    "transformer": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 4),
        (4, 9, 8),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_blocks_are_found_that_keep_less_and_give_the_same_gradients(name):
    build, shape = MODELS[name]
    plain, recomputed, inputs = build(), build(), torch.randn(shape)
    recomputed.load_state_dict(plain.state_dict())
    with checkpointing(recomputed, find_blocks(Trial(recomputed, inputs))):
        less, state = kept_and_gradients(recomputed, inputs)
    more, expected = kept_and_gradients(plain, inputs)
    assert difference(state, expected) == 0 and less < 0.6 * more
    assert not any("forward" in vars(module) for module in recomputed.modules())


@pytest.mark.parametrize("strategy", SHARDED)
@pytest.mark.slow
def test_bf16_weights_follow_autocast_and_resume(root, strategy):
    folder = root / f"half-{strategy}"
    assert 0 < difference(root / "autocast", folder) < difference(root / "autocast", root / "still") / 10
    assert difference(average(root / "autocast"), average(folder)) < 5e-3
    assert summary(folder)["val_ema_loss"] == pytest.approx(summary(root / "autocast")["val_ema_loss"], abs=2e-3)
    assert difference(folder, root / f"half-{strategy}-resumed") == 0


@pytest.mark.parametrize("strategy", SHARDED)
def test_masters_and_frozen_weights_lose_no_bit(root, strategy):
    expected, folder = weights(root / "still"), root / f"still-{strategy}"
    saved = trainer.load(f"{folder}/checkpoints/step-00000003", model=Net(awkward=True)).model.state_dict()
    for name, _ in Net(awkward=True).named_parameters():
        assert torch.equal(weights(folder)[name], expected[name]) and torch.equal(saved[name], expected[name]), name


def test_a_checkpoint_of_bf16_weights_resumes_without_them(root):
    assert difference(root / "half-zero3", root / "half-to-single") < 5e-3


@pytest.mark.parametrize("strategy", ["ddp", "zero2", "zero3", "fsdp"])
def test_gradients_in_bf16_differ_by_their_rounding_alone(root, strategy):
    assert 1e-6 < difference(root / "single", root / f"traffic-{strategy}") < 1e-3


@pytest.mark.parametrize("strategy", ["zero3", "fsdp"])
def test_bf16_weights_halve_the_bytes_gathered(pictures, strategy):
    def gathered(*settings):
        broadcast, plain = [], fsdp.gather_in_place

        def counting(output, *rest, **named):
            broadcast.append(output.nbytes)
            return plain(output, *rest, **named)

        user = fsdp if strategy == "fsdp" else zero_setup
        with torch.profiler.profile(record_shapes=True) as recording, replaced(user, "gather_in_place", counting):
            short = ["train.steps=1", "model.args.hidden=5000", "data.val=holdout", "data.holdout=0"]
            trainer.fit(config_for(pictures), short, f"backend/{strategy}", settings)
        sizes = {"float": 4, "c10::BFloat16": 2, "unsigned char": 1}
        events = [event for event in recording.profiler.kineto_results.events() if "c10d::_allgather" in event.name()]
        # On gloo, both gather by a broadcast from each process.
        return sum(event.shapes()[0][0] * sizes[event.dtypes()[0]] for event in events) + sum(broadcast)

    full, half = in_group(2, lambda: (gathered("run.dir=a"), gathered("run.dir=b", HALF)))
    assert full > 4 * 44 * 5000 and half / full < 0.6


@pytest.mark.parametrize("name", ["hybrid", "to-hybrid", "from-hybrid"])
def test_hybrid_sharding_on_two_by_two_ends_where_one_process_does(root, name):
    assert difference(root / "single", root / name) < 1e-5
    assert difference(average(root / "single"), average(root / name)) < 1e-5


def test_hybrid_sharding_holds_a_half_and_not_a_quarter(pictures):
    def share():
        model, held = Net(hidden=1000), []
        with register_optimizer_step_post_hook(lambda *_: held.append(model.head[0].weight.to_local().shape)):
            trainer.fit(config_for(pictures), HYBRID, "train.steps=1", model=model)
        return held

    assert in_group(4, share) == [(500, 44)]


@pytest.mark.parametrize("shared", [True, False])
def test_processes_that_reach_the_store_each_write_files(root, pictures, shared):
    def work():
        written, write = [], LocalStore.write
        if not shared:
            os.chdir(Path(tempfile.mkdtemp(dir=".")) if dist.get_rank() else ".")

        def noting(store, name, content):
            written.append(name)
            write(store, name, content)

        with replaced(writer, "_FILE_BYTES", 4000), replaced(LocalStore, "write", noting):
            trainer.fit(config_for(pictures), BASE, "backend/zero3", "run.dir=run")
        everyone = [None, None]
        dist.all_gather_object(everyone, sum(name.endswith(".safetensors") for name in written))
        return everyone

    in_group(2, lambda: trainer.fit(config_for(pictures), "train.steps=1").dir)  # so that the group has met
    first, second = in_group(2, work)
    assert second > first / 2 if shared else second == 0
    assert not list(Path().glob("**/probe-*")) and not list(Path().glob("tmp*/run"))
    cut_at(3, "run", "resumed")
    assert difference(root / "single", trainer.fit(config_for(pictures), BASE, "run.dir=resumed").dir) < 1e-5


class Following(Net):
    """Moves a frozen weight itself, as a momentum encoder does."""

    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.behind = nn.Parameter(torch.zeros(9999, num_classes), requires_grad=False)

    def forward(self, images):
        if self.training:
            self.behind.data.lerp_(self.head[-1].bias.data, 0.5)
        return super().forward(images) + self.behind[0]


def test_frozen_weights_are_stored_once_unless_the_model_changes_them(pictures):
    frozen = [config_for(pictures), BASE, "model.args.hidden=500", "model.freeze=head.0"]
    cut_at(3, in_group(2, lambda: trainer.fit(frozen, "backend/zero3", "run.dir=sharded").dir), "resumed")
    assert (
        difference("sharded", trainer.fit(frozen, "run.dir=resumed", "checkpoint.keep=1", "checkpoint.best=null").dir)
        < 1e-5
    )
    checkpoints = Path("resumed/checkpoints")
    assert [path.name for path in checkpoints.glob("frozen-*")] == ["frozen-00000003"]
    for manifest in checkpoints.glob("*/checkpoint.json"):
        assert [file["folder"] for file in json.loads(manifest.read_text())["files"]].count("frozen-00000003") == 1
        assert "head.0.weight" not in load_file(manifest.with_name("model-00000.safetensors"))

    def train(folder):
        torch.manual_seed(0)
        return trainer.fit(config_for(pictures), BASE[3:], f"run.dir={folder}", model=Following(3)).dir

    cut_at(3, train("whole"), "cut")
    assert difference("whole", train("cut")) == 0 and not list(Path("whole/checkpoints").glob("frozen-*"))


def test_utilisation_is_the_arithmetic_over_the_peak(pictures):
    model = nn.Sequential(nn.Flatten(), nn.Linear(432, 50), nn.Tanh(), nn.Linear(50, 3))
    result = trainer.fit(config_for(pictures), "backend.peak_tflops=0.001", model=model)
    flops = 2 * (2 * 432 * 50 + 3 * 50 * 3)  # the first layer's input needs no gradient
    for row in (*rows(result.dir), result.summary):
        assert row["mfu"] == pytest.approx(row["images_per_second"] * flops / 1e9)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([HALF], "needs ZeRO or FSDP"),
        ([HALF, "backend/fsdp", "backend/fp16"], "computes in bf16"),
        (HYBRID, "does not divide 1 processes"),
        (["backend/zero2", "backend.shard_size=2"], "shard_size does not apply to zero2"),
        (["backend/fsdp", "backend.compile=reduce-overhead"], "uses CUDA graphs"),
        ([RECOMPUTED, "quantize.mode=qat"], "finds no block"),
    ],
)
def test_what_cannot_work_is_refused(pictures, settings, message):
    with pytest.raises(trainer.UserError, match=message):
        trainer.fit(config_for(pictures), settings)


def test_zeros_round_robin_order_changes_neither_the_run_nor_its_checkpoints(root):
    assert difference(root / "single", root / "round-robin") < 1e-5
    assert difference(root / "single", root / "from-round-robin") < 1e-5
