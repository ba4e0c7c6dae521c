"""Convolutions as matrix products and on small maps, against PyTorch's own in float64."""

import random
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional

import trainer
from support.groups import in_group
from support.runs import difference, weights
from trainer.backend import convolution
from trainer.backend.small_maps import padding_small_maps


def tensors(batch, inner, outer, height, width):
    draws = torch.Generator().manual_seed(0)
    shapes = (batch, inner, height, width), (outer, inner, 3, 3), (batch, outer, height, width)
    return [torch.randn(one, generator=draws).contiguous(memory_format=torch.channels_last) for one in shapes]


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(
    "sizes", [(3, 5, 7, 4, 4), (2, 8, 3, 7, 14), (5, 4, 4, 1, 9), (1, 1, 1, 8, 5), (9, 2, 3, 6, 6)]
)
@pytest.mark.parametrize("wanted", [(0, 1), (0,), (1,)])
def test_the_result_and_its_gradients_are_pytorchs(sizes, wanted, monkeypatch):
    monkeypatch.setattr(convolution, "_VALUES_IN_A_CACHE", 1)
    *given, arriving = tensors(*sizes)
    results = []
    for dtype in (torch.float32, torch.float64):
        own = [one.to(dtype, copy=True).requires_grad_(at in wanted) for at, one in enumerate(given)]
        output = convolution.Lowered.apply(*own) if dtype == torch.float32 else functional.conv2d(*own, padding=1)
        results.append([output, *torch.autograd.grad(output, [own[at] for at in wanted], arriving.to(dtype))])
    assert max(map(error, *results)) < 2e-6


def test_a_gradient_can_be_differentiated():
    x, weight, _ = (one.requires_grad_() for one in tensors(2, 3, 4, 6, 6))

    def of_the_penalty(output):
        [slope] = torch.autograd.grad(output.square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), weight)[0]

    expected = of_the_penalty(functional.conv2d(x, weight, padding=1))
    assert error(of_the_penalty(convolution.Lowered.apply(x, weight)), expected) < 1e-5


@pytest.mark.parametrize(
    ("sizes", "settings", "is_lowered"),
    [
        ((16, 192, 192, 8, 8), {}, True),
        ((15, 192, 192, 8, 8), {}, False),
        ((8, 64, 64, 32, 32), {}, True),
        ((7, 64, 64, 32, 32), {}, False),
        ((8, 48, 192, 32, 32), {}, False),
        ((16, 192, 192, 5, 5), {}, False),
        *(((16, 192, 192, 8, 8), {name: 2}, False) for name in ("stride", "padding", "dilation")),
    ],
)
def test_the_shapes_alone_decide(sizes, settings, is_lowered):
    x, weight, _ = tensors(*sizes)
    arguments = {"bias": torch.arange(float(len(weight))), "padding": 1} | settings
    found = convolution.conv2d(x.requires_grad_(), weight, **arguments)
    assert any("Lowered" in node.name() for node, _ in found.grad_fn.next_functions if node) == is_lowered
    assert error(found, functional.conv2d(x, weight, **arguments)) < 2e-6


def wide_net():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 128, 1), nn.Conv2d(128, 128, 3, padding=1), nn.SiLU(inplace=True), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, 3))


@pytest.mark.skipif(not convolution.can_lower(), reason="this CPU keeps PyTorch's convolutions")
@pytest.mark.parametrize(("strategy", "processes"), [("auto", 1), ("zero3", 2)])
def test_a_run_has_the_same_weights_up_to_rounding(pictures, tmp_path, strategy, processes):
    def run(*more):
        own = f"data.source={pictures}", "train.steps=4", "train.batch_size=32", "log.report=false"
        return trainer.fit(own, "backend.precision=fp32", "backend.device=cpu", more, model=wide_net()).dir

    lowered = in_group(processes, lambda: run(f"backend.strategy={strategy}", f"run.dir={tmp_path / 'lowered'}"))
    assert 0 < difference(lowered, run("backend.convolution=torch")) < 1e-6


def test_small_maps_in_bf16_have_the_gradients_of_float64():
    draws = random.Random(0)
    torch.manual_seed(0)
    for _ in range(300):
        axes, taps, stride = draws.choice([1, 2, 2, 3]), draws.choice([3, 5, 7]), draws.choice([1, 2, 3])
        padding = draws.choice([taps // 2, "same"]) if stride == 1 else taps // 2
        sides, inner = [draws.choice([1, 2, 3]) for _ in range(axes)], 4 if axes == 3 else 64
        x, weight = torch.randn(8, inner, *sides).bfloat16(), torch.randn(16, inner, *[taps] * axes).bfloat16()
        found = []
        for kind, context in ((torch.float64, nullcontext), (torch.bfloat16, padding_small_maps)):
            own = weight.to(kind).requires_grad_()
            with context():
                output = getattr(functional, f"conv{axes}d")(x.to(kind), own, None, stride, padding)
            found.append(torch.autograd.grad(output.square().sum(), own)[0])
        assert (found[1] - found[0]).abs().max() < 0.02 * found[0].abs().max(), (sides, taps, stride)


def test_a_run_in_bf16_leaves_alone_the_weights_that_meet_only_padding(pictures):
    layers = nn.Conv2d(3, 64, 12), nn.Conv2d(64, 64, 3, stride=2, padding=1), nn.Flatten(), nn.Linear(64, 3)
    keys = "train.steps=3", "train.batch_size=8", "optim.weight_decay=0", "backend.precision=bf16", "log.report=false"
    before = layers[1].weight.detach().clone()
    folder = trainer.fit(f"data.source={pictures}", keys, model=nn.Sequential(*layers)).dir
    moved = (weights(folder)["1.weight"] != before).flatten(0, 1).any(0)
    assert moved.nonzero().tolist() == [[1, 1]]
