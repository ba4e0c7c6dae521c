"""Every validation sample counts exactly once, on any number of processes."""

import pytest
import torch
from torchvision import datasets, transforms

from support.images import CLASSES, write_folders
from support.nets import Net
from support.runs import Run, Runs, config_for, summary, weights

CASES = [(count, strategy) for count in (23, 1) for strategy in ("ddp", "zero3")]


@pytest.fixture(scope="module")
def validation_sets(tmp_path_factory):
    return {count: write_folders(tmp_path_factory.mktemp("val"), val=count) / "val" for count in (23, 1)}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, pictures, validation_sets):
    base = [config_for(pictures), "train.steps=4", "train.batch_size=24", "data.mean=0.5", "data.std=0.25"]
    cases = {
        f"{count}-{strategy}-on-{processes}": Run(
            processes, [f"data.val={validation_sets[count]}", f"backend/{strategy}"]
        )
        for count, strategy in CASES
        for processes in (1, 2, 3)
    }
    return Runs(tmp_path_factory.mktemp("runs"), base, cases)


@pytest.mark.parametrize("processes", [1, 2, 3])
@pytest.mark.parametrize(("count", "strategy"), CASES)
@pytest.mark.slow
def test_the_count_and_the_loss_are_those_of_one_plain_pass(runs, validation_sets, count, strategy, processes):
    model = Net()
    model.load_state_dict(weights(runs / f"{count}-ddp-on-1"))
    data = datasets.ImageFolder(validation_sets[count], transforms.ToTensor())
    assert data.classes == list(CLASSES[:count])
    images, labels = torch.utils.data.default_collate(list(data))
    logits = model.eval()((images - 0.5) / 0.25)

    scores = summary(runs / f"{count}-{strategy}-on-{processes}")
    assert scores["val_samples"] == count
    assert scores["val_loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item(), abs=1e-6)
    assert scores["val_top1"] == (logits.argmax(1) == labels).sum().item() / count
