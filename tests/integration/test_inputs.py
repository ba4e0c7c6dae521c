"""Whole runs with the augmentations, array files and launcher flags that the unit tests cover alone."""

import json
import os
from pathlib import Path

import netCDF4
import numpy as np
import pytest

import trainer
from support.formats import opened
from support.nets import Net
from support.runs import config_for, in_this_process
from trainer import UserError
from trainer.distributed.launch.settings import follow_launcher


@pytest.mark.parametrize("preset", ["cifar", "imagenet"])
def test_progressive_resizing_gives_each_size_an_equal_share_and_validates_at_the_full_one(pictures, preset):
    model, seen = Net(), {True: [], False: []}
    model.register_forward_pre_hook(lambda module, inputs: seen[module.training].append(inputs[0].shape[2:]))
    settings = [f"augment.preset={preset}", "augment.sizes=[6,8,12]", "train.steps=6", "train.micro_batch_size=16"]
    trainer.fit(config_for(pictures), settings, model=model)
    assert seen[True] == [(side, side) for side in (6, 6, 8, 8, 12, 12)] and seen[False][-1] == (12, 12)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["augment.lighting=0.1", "data.channels=1"], "8-bit images of 3 channels"),
        (["augment.policy_ops=3"], "need policy randaugment"),
        (["augment.sizes=[6,12]", "model.name=mlp"], "Check augment.sizes"),
    ],
)
def test_augmentation_that_does_not_fit(pictures, overrides, message):
    with pytest.raises(UserError, match=message):
        trainer.fit(config_for(pictures), overrides)


def test_a_netcdf_file_larger_than_memory_trains():
    count = 2 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // (512 * 512)
    with netCDF4.Dataset("set.nc", "w", format="NETCDF3_64BIT_DATA") as file:
        file.set_fill_off()  # so the file is sparse, and takes no room
        for axis, length in (("idx", count), ("Y", 512), ("X", 512)):
            file.createDimension(axis, length)
        file.createVariable("labels", "u1", ("idx",))
        file.createVariable("images", "u1", ("idx", "Y", "X"))[-1] = 255
        file["labels"][:] = np.arange(count) % 2
    settings = ["model.name=mlp", "data.image_size=8", "train.steps=2", "train.batch_size=4", "data.holdout=0"]
    result = trainer.fit("data.source=set.nc", settings, "augment.preset=none", "data.resident_mb=1").summary
    Path("set.nc").unlink()
    assert result["train_samples"] == count


def test_the_file_that_pnetcdf_wrote_trains(real_data):
    path = real_data / "netcdf/mnist_images.nc"
    settings = ["model.name=mlp", "train.batch_size=12", "train.epochs=8", "optim.lr=0.02"]
    result = trainer.fit(f"data.source={path}", settings).summary
    assert (result["train_samples"], result["val_samples"]) == (60, 12)
    assert result["train_top1"] > 0.8 and result["val_top1"] >= 0.5
    train = opened(path, holdout=0)["train"]
    assert train.block(np.arange(len(train))).max() == 255


@pytest.mark.parametrize("flags", [["--deepspeed", "ds.json"], ["--deepspeed", "--deepspeed-config=ds.json"]])
def test_the_run_repeats_without_the_file(pictures, flags):
    Path("ds.json").write_text(json.dumps({"gradient_clipping": 0.3}))
    Path("own.yaml").write_text(json.dumps(config_for(pictures)))
    status, _, errors = in_this_process(
        "--local_rank", "0", "train", "own.yaml", *flags, "train.steps=1", "run.dir=run"
    )
    Path("ds.json").unlink()
    assert status == 0, errors
    assert follow_launcher("run/config.yaml").optim.clip_norm == 0.3
