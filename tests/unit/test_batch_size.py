"""The automatic micro-batch, against what PyTorch's allocator reports of a real step."""

from itertools import accumulate

import pytest
import torch
import torchvision
from torch import nn

import trainer
from trainer.config.plan import largest_micro_batch
from trainer.engine import batch_size
from trainer.models.probe import Trial


def peak_bytes_of_a_step(model, inputs):
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as recording:
        model(inputs.clone()).square().mean().backward()
        optimizer.step()
    events = sorted(recording.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    weights = sum(parameter.nbytes for parameter in model.parameters())
    return weights + max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


@pytest.mark.parametrize(("name", "megabytes"), [("resnet18", 300), ("mobilenet_v2", 200)])
def test_a_step_at_the_chosen_size_fits_and_fills_over_half_of_the_memory(name, megabytes):
    model, config = torchvision.models.get_model(name), trainer.load_config("train.batch_size=100000")
    room, libraries = megabytes << 20, 1 << 30  # as benchmarks/README.md has it
    most = batch_size.sample_limits(
        model,
        lambda count: Trial(model, torch.ones(count, 3, 64, 64)),
        100000,
        config,
        "fp32",
        1,
        libraries + room,
        1 << 50,
    ).in_memory
    assert room / 2 < peak_bytes_of_a_step(model, torch.ones(most, 3, 64, 64)) < room


def test_a_frozen_backbone_leaves_room_for_more_samples():
    model, config = torchvision.models.resnet18(), trainer.load_config("train.batch_size=100000")
    arguments = (
        model,
        lambda count: Trial(model, torch.ones(count, 3, 64, 64)),
        100000,
        config,
        "fp32",
        1,
        2 << 30,
        1 << 50,
    )
    whole = batch_size.sample_limits(*arguments).in_memory
    nn.ModuleList([model.conv1, model.bn1, model.layer1, model.layer2]).requires_grad_(False)
    assert batch_size.sample_limits(*arguments).in_memory > 3 * whole


@pytest.mark.parametrize(("processes", "most", "micro"), [(1, None, 96), (1, 95, 48), (2, 40, 24), (3, 1, 1)])
def test_the_micro_batch_is_the_largest_that_fits_and_shares_out(processes, most, micro):
    assert largest_micro_batch(96, processes, most) == micro
