"""No later score is of images that the model was trained on, unless the user is told."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

import trainer
from support.images import save, write_folders
from support.runs import answer, config_for, in_this_process, summary
from trainer import UserError

SHORT = ["train.steps=4", "model.name=support.nets:Net", "train.batch_size=16", "backend.device=cpu"]


def noise(seed):
    return np.random.default_rng(seed).integers(0, 255, (12, 12, 3), dtype=np.uint8)


def scored(*arguments, split="val"):
    found = answer("eval", *arguments, f"--split={split}")
    return found[f"{split}_samples"], pytest.approx(found[f"{split}_loss"], abs=1e-5)


@pytest.fixture
def run():
    write_folders(Path(), photos=90)
    return trainer.fit(SHORT, "data.source=photos", "data.holdout=0.2", "run.dir=run").dir


def test_the_hold_out_outlasts_new_renamed_and_moved_photos(run):
    logged = summary(run)["val_samples"], summary(run)["val_loss"]
    assert in_this_process("export", run, "--out=model.pt2")[0] == 0
    shutil.copy(f"{run}/model.safetensors", "alone.safetensors")
    save(Path("photos/ant/000-new.png"), noise(1))
    Path("photos/bee/001.png").rename("photos/bee/zzz.png")
    assert scored(run) == logged
    Path("photos").rename("moved")
    for model in (run, "model.pt2", "alone.safetensors", f"{run}/checkpoints/step-00000004"):
        assert scored(model, "data.source=moved") == logged


def test_a_run_that_starts_from_the_weights_holds_out_the_same_images(run):
    save(Path("photos/ant/000-new.png"), noise(1))
    later = trainer.fit(SHORT, "data.source=photos", "data.holdout=0.3", f"model.weights={run}", "run.dir=later")
    assert (later.summary["train_samples"], later.summary["val_samples"]) == (73, 18)
    held = [json.loads(Path(folder, "run.json").read_text())["split"]["held_out"] for folder in (run, "later")]
    assert held[0] == held[1]


def test_scoring_training_images_is_warned_of(run):
    shutil.copytree("photos", "copy")
    assert "was trained on some of these samples" in in_this_process("eval", run, "data.val=copy")[2]


def test_an_image_in_both_splits_and_a_small_validation_set_are_warned_of(messages):
    write_folders(Path("set"), train=30, val=4)
    shutil.copy("set/train/cow/002.png", "set/val/cow/copy.png")
    trainer.fit(SHORT, "data.source=set")
    assert "1 of the 5 validation samples are training samples too, such as set/val/cow/copy.png" in messages.text
    assert "only 5 validation samples, so each is 20% of the score" in messages.text


def test_a_lengthened_run_and_another_test_split_are_scored_again():
    write_folders(Path("set"), train=32, val=6, test=9)
    settings = [SHORT, "data.source=set", "data.test=set/test", "run.dir=run"]
    first = trainer.fit(settings).summary["test_loss"]
    longer = trainer.fit(settings, "train.steps=8").summary
    assert longer["test_loss"] != first and scored("run", split="test") == (9, longer["test_loss"])
    save(Path("set/test/ant/new.png"), noise(1))
    assert trainer.fit(settings, "train.steps=8").summary["test_samples"] == 10
    assert "test_loss" not in trainer.fit(settings, "data.test=null", "train.steps=9").summary


def test_one_file_under_two_spellings_has_one_label(pictures):
    shutil.copytree(f"{pictures}/train", "images")
    rows = [f"{path},{path.parent.name}" for path in sorted(Path("images").rglob("*.png"))]
    Path("labels.csv").write_text("\n".join(["path,label", *rows, "./images/bee/../ant/000.png,cow"]))
    with pytest.raises(UserError, match=r"as ant on line 2, and as cow on line 98"):
        trainer.fit(config_for("labels.csv"))


def named(classes, labels):
    data = TensorDataset(torch.eye(3)[[ord(classes[label]) - ord("a") for label in labels]], torch.tensor(labels))
    data.classes = classes
    return data


def test_own_datasets_are_matched_by_class_name_and_checked_for_overlap(messages):
    (model := nn.Linear(3, 3)).load_state_dict({"weight": 9 * torch.eye(3), "bias": torch.zeros(3)})
    train, settings = named(["a", "b", "c"], [0, 1, 2] * 4), ["train.steps=1", "train.batch_size=4"]
    result = trainer.fit(settings, model=model, train_data=train, val_data=named(["b", "c"], [0, 1, 1]))
    assert result.summary["val_top1"] == 1
    with pytest.raises(UserError, match="classes that train_data lacks: c"):
        trainer.fit(settings, model=model, train_data=named(["a", "b"], [0, 1] * 4), val_data=train)
    trainer.fit(settings, model=model, train_data=Subset(train, range(8)), val_data=Subset(train, range(6, 12)))
    assert "2 of the 6 validation samples are training samples too" in messages.text
