"""The recipe that a command without a model gets, and the runs that began before it got one."""

from pathlib import Path

import numpy as np
import pytest

import trainer
from support.groups import in_group
from support.images import CLASSES, save, write_folders
from support.runs import cut_at, difference, in_this_process
from trainer import load_config
from trainer.checkpoint.migrate import EARLIER_RECIPES
from trainer.distributed.launch.settings import follow_launcher
from trainer.engine.folder_name import default_folder
from trainer.engine.recipe import with_recipe


def write_set(shape, dtype=np.uint8):
    for index in range(6):
        pixels = np.random.default_rng(index).integers(0, np.iinfo(dtype).max, shape(index), dtype=dtype)
        save(Path("set", CLASSES[index % 3], f"{index}.png"), pixels)


@pytest.mark.parametrize(
    ("shape", "dtype", "recipe"),
    [
        (lambda index: (150 + index, 200, 3), np.uint8, "finetune"),
        (lambda index: (200, 200), np.uint8, "finetune"),
        (lambda index: (32, 32, 3), np.uint8, "finetune"),
        (lambda index: (28, 28), np.uint8, "scratch"),
        (lambda index: (16, 16, 3), np.uint8, "scratch"),
        (lambda index: (200, 200), np.uint16, "scratch"),
    ],
)
def test_the_recipe_follows_the_images_and_lies_beneath_the_users_keys(shape, dtype, recipe, messages):
    write_set(shape, dtype)
    keys = "data.source=set", "train.epochs=10", "train.batch_size=256", "optim.lr=0.5"
    assert with_recipe(keys) == load_config(recipe, keys)
    assert f"recipe: {recipe}, because" in messages.text


def test_measurements_in_many_channels_start_from_scratch():
    np.savez("set.npz", images=np.zeros((12, 40, 40, 7), np.uint8), labels=np.arange(12) % 2)
    assert with_recipe("data.source=set.npz") == load_config("scratch", "data.source=set.npz")


@pytest.mark.parametrize("key", ["model.name=resnet18", "optim.momentum=0.5", "train.loss=torch.nn:L1Loss"])
def test_whoever_has_their_own_way_gets_no_recipe(key, pictures):
    assert with_recipe(f"data.source={pictures}", key) == load_config(f"data.source={pictures}", key)


@pytest.mark.slow
def test_the_bare_command_is_the_named_one_on_any_layout(pictures):
    keys = f"data.source={pictures}", "train.steps=2", "backend/exact"
    named = trainer.fit("scratch", keys, "run.dir=named").dir
    bare = in_group(2, lambda: trainer.fit(keys, f"run.dir={Path.cwd() / 'bare'}").dir)
    assert difference(named, bare) == 0


def test_weights_that_cannot_be_fetched_lead_to_scratch(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    write_folders(Path(), lambda index: (40 + index, 50), photos=12)
    status, _, errors = in_this_process("train", "data.source=photos")
    assert status == 2
    assert "Cannot load the weights" in errors
    assert "trainer train scratch" in errors.splitlines()[-1]


@pytest.mark.parametrize("recipe", [[], ["finetune"]])
def test_the_command_that_began_a_run_in_an_earlier_release_resumes_it(recipe, pictures):
    keys = [f"data.source={pictures}", "train.steps=2", "train.batch_size=8", "checkpoint.every_steps=1"]
    keys += ["model.name=timm/test_resnet", "model.pretrained=false"] if recipe else []
    earlier = follow_launcher([EARLIER_RECIPES[name] for name in recipe], keys)
    unbroken = trainer.fit(earlier, "run.dir=unbroken").dir
    cut_at(1, Path(unbroken), folder := Path(default_folder(earlier, has_objects=False)))
    assert Path(trainer.fit(recipe, keys).dir).name == folder.name
    assert difference(unbroken, folder) == 0
    assert with_recipe(recipe, keys, "run.dir=unbroken").model == earlier.model
    assert with_recipe(recipe, keys, "run.dir=new").model != earlier.model
