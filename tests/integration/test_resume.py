"""What is saved and kept, and what the same command does with a folder that holds a run."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import trainer
from support import stored_images, stored_sets
from support.images import write_folders
from support.nets import Net
from support.runs import (
    ROOT,
    answer,
    config_for,
    contents,
    cut_at,
    difference,
    rows,
    saved_steps,
    summary,
    untimed_rows,
)
from trainer import RunError, UserError

NEWEST = Path("run/checkpoints/step-00000014")


@pytest.fixture(scope="module")
def settings(pictures):
    return [
        config_for(pictures),
        "checkpoint.every_steps=7",
        "checkpoint.keep=9",
        "checkpoint.best=null",
        "run.dir=run",
    ]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, settings):
    return trainer.fit(settings, f"run.dir={tmp_path_factory.mktemp('finished')}").dir


@pytest.fixture
def killed(finished):
    return cut_at(14, finished, "run")


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        (["checkpoint.every_steps=3", "checkpoint.keep=2"], [18, 20]),
        (["checkpoint.every_epochs=1"], [6, 12, 18, 20]),
        (["checkpoint.every_steps=null"], [20]),
        (["checkpoint.every_steps=null", "checkpoint.every_minutes=1e-9"], list(range(12, 21))),
    ],
)
def test_saving_by_steps_epochs_or_minutes_changes_no_result(settings, finished, overrides, steps):
    trainer.fit(settings, *overrides)
    assert saved_steps("run") == steps and len(list(Path("run/checkpoints").iterdir())) == len(steps)
    assert difference(finished, "run") == 0 and untimed_rows("run") == untimed_rows(finished)


def test_the_best_checkpoint_outlives_later_ones_and_a_resume(settings):
    worst_is_best = [settings, "checkpoint.best=val/loss", "checkpoint.best_mode=max", "checkpoint.keep=1"]
    trainer.fit(worst_is_best, "train.steps=12")
    trainer.fit(worst_is_best)
    best = max((row for row in rows("run") if "val/loss" in row), key=lambda row: row["val/loss"])
    assert best["step"] <= 12 and saved_steps("run") == [best["step"], 20]
    assert summary("run")["best"] == {
        "metric": "val/loss",
        "mode": "max",
        "value": best["val/loss"],
        "step": best["step"],
    }


@pytest.mark.parametrize(("best", "message"), [("val/f1", "does not log"), ("val/own", "best_mode")])
def test_a_best_metric_that_cannot_be_used_is_refused(settings, best, message):
    with pytest.raises(UserError, match=message):
        trainer.fit(settings, f"checkpoint.best={best}", metrics={"own": lambda out, y: 1.0})


def test_a_checkpoint_is_what_the_specification_says(finished):
    folder = Path(finished, "checkpoints/step-00000020")
    manifest = json.loads((folder / "checkpoint.json").read_text())
    recorded = manifest.pop("sha256")
    assert hashlib.sha256(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode()).hexdigest() == recorded
    assert (manifest["format_version"], manifest["progress"]["step"]) == (5, 20)
    assert {path.name for path in folder.iterdir()} == {
        "checkpoint.json",
        *(file["name"] for file in manifest["files"]),
    }
    for file in manifest["files"]:
        assert hashlib.sha256((folder / file["name"]).read_bytes()).hexdigest() == file["sha256"]
    assert difference(load_file(folder / "model-00000.safetensors"), finished) == 0
    assert set(load_file(folder / "optimizer-00000.safetensors")) == {
        f"{n}/momentum_buffer" for n, _ in Net().named_parameters()
    }


def test_a_large_state_is_cut_into_files_and_resumes(settings, monkeypatch):
    monkeypatch.setattr("trainer.checkpoint.writer._FILE_BYTES", 1000)
    whole = trainer.fit(settings, "run.dir=whole").dir
    cut_at(14, whole, "run")
    assert len(list(NEWEST.glob("optimizer-*"))) > 2
    assert difference(whole, trainer.fit(settings).dir) == 0


def test_a_compiled_model_is_saved_under_plain_names(settings):
    trainer.fit(settings, "train.steps=2", model=torch.compile(Net(), backend="eager"))
    for file in ("model.safetensors", "checkpoints/step-00000002/model-00000.safetensors"):
        assert load_file(Path("run", file)).keys() == Net().state_dict().keys()
    assert trainer.fit(settings, "train.steps=3", model=Net()).summary["steps"] == 3


def test_a_finished_run_says_so_and_changes_nothing(settings, finished, messages):
    before = contents(finished)
    result = trainer.fit(settings, f"run.dir={finished}", "backend/zero2", "log.every_steps=1")
    assert "is finished" in messages.text and contents(finished) == before
    assert result.summary == summary(finished) and difference(dict(result.model.state_dict()), finished) == 0


def test_the_default_folder_is_the_same_on_any_layout_and_differs_between_runs(pictures):
    folders = [
        trainer.fit(config_for(pictures), "train.steps=1", *more).dir for more in ([], ["backend/ddp"], ["seed=1"])
    ]
    assert folders[0] == folders[1] != folders[2]


def test_each_step_is_logged_once_even_after_half_a_line(settings, finished, killed):
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 2')
    trainer.fit(settings, "data.workers=1", "data.resident_mb=0")
    assert untimed_rows("run") == untimed_rows(finished) and difference(finished, "run") == 0


def test_a_kill_after_the_last_checkpoint_leaves_only_the_results_to_write(settings, finished):
    trainer.fit(settings, f"run.dir={cut_at(20, finished, 'run')}", "checkpoint.keep=1")
    assert summary("run") == summary(finished) and difference(finished, "run") == 0 and saved_steps("run") == [20]


def test_the_checkpoints_alone_are_enough(settings, finished, killed):
    shutil.copytree("run/checkpoints", "elsewhere/checkpoints")
    assert difference(finished, trainer.fit(settings, "run.dir=elsewhere").dir) == 0


def test_a_longer_run_goes_on_from_the_end(settings, messages):
    constant = [settings, "schedule.name=constant"]
    trainer.fit(constant, "train.steps=9")
    trainer.fit(constant, "train.epochs=3")
    assert "grows from 9 to 18 steps" in messages.text
    assert difference("run", trainer.fit(constant, "train.epochs=3", "run.dir=unbroken").dir) == 0


def test_the_precision_may_change(settings, finished, killed):
    assert trainer.fit(settings, "backend/bf16").summary["precision"] == "bf16"
    assert 0 < difference(finished, "run") < 2e-2


def test_the_data_may_move(settings, finished, killed, pictures):
    shutil.copytree(pictures, "moved")
    assert difference(finished, trainer.fit(settings, "data.source=moved").dir) == 0


@pytest.mark.slow
def test_a_micro_batch_is_kept_on_more_processes_and_another_is_refused(settings):
    whole = [settings, "train.micro_batch_size=auto"]
    assert trainer.fit(whole, "train.steps=2").config.train.micro_batch_size == 16
    assert trainer.fit(whole, "train.steps=4", "backend.processes=2").config.train.micro_batch_size == 16
    with pytest.raises(trainer.UserError, match=r"train\.micro_batch_size: 16 -> 8"):
        trainer.fit(settings, "train.steps=8", "train.micro_batch_size=8")


@pytest.mark.parametrize(
    ("override", "difference_shown", "can_accept"),
    [
        ("optim.lr=0.2", "optim.lr: 0.1 -> 0.2", True),
        ("seed=1", "seed: 0 -> 1", True),
        ("train.micro_batch_size=8", "train.micro_batch_size: 4 -> 8", True),
        ("data.mean=0.5", "data.mean: ", True),
        ("train.steps=15", "20 steps -> 15 steps", True),
        ("train.steps=10", "20 steps -> 10 steps", False),
        ("optim.name=adamw", 'optim.name: "sgd" -> "adamw"', False),
        ("model.args.hidden=5", "the model's tensors: head.0.weight", False),
    ],
)
def test_another_change_is_refused_with_a_way_to_go_on(settings, killed, override, difference_shown, can_accept):
    before = contents("run")
    with pytest.raises(UserError, match="set run.dir to another folder; model.weights=run") as refusal:  # noqa: RUF043
        trainer.fit(settings, override)
    assert difference_shown in str(refusal.value) and contents("run") == before
    assert ("run.accept_changes=true" in str(refusal.value)) == can_accept
    if can_accept:
        assert trainer.fit(settings, override, "run.accept_changes=true").summary["steps"] > 14
    else:
        with pytest.raises(UserError):
            trainer.fit(settings, override, "run.accept_changes=true")


@pytest.mark.parametrize("change", ["fewer", "relabelled", "other pixels"])
def test_other_data_is_refused(settings, killed, pictures, change):
    image = Path(shutil.copytree(pictures, "set"), "train/ant/000.png")
    if change == "fewer":
        image.unlink()
    elif change == "relabelled":
        image.rename("set/train/bee/000.png")
    else:
        shutil.copy(write_folders(Path("other"), train=4) / "train/ant/003.png", image)
    with pytest.raises(UserError, match="the train data has other contents: 96 samples"):
        trainer.fit(settings, "data.source=set")


def test_own_objects_resume_and_another_dataset_is_refused():
    inputs = torch.linspace(-1, 1, 60).view(20, 3)

    def fit(steps, folder, scale=1):
        torch.manual_seed(0)
        config = {"train": {"steps": steps, "batch_size": 4}, "schedule.name": "constant", "checkpoint.every_steps": 3}
        objects = {"model": nn.Linear(3, 3), "loss": nn.MSELoss(), "metrics": {"undefined": lambda *_: float("nan")}}
        return trainer.fit(config, f"run.dir={folder}", train_data=TensorDataset(inputs, scale * inputs), **objects)

    fit(7, "first")
    cut_at(6, "first", "run")
    with pytest.raises(UserError, match="other contents"):
        fit(12, "run", scale=2)
    assert torch.equal(fit(12, "run").model.weight, fit(12, "unbroken").model.weight)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-40] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("model-00000.safetensors", flip_a_bit),
        ("optimizer-00000.safetensors", lambda path: path.write_bytes(path.read_bytes()[:100])),
        ("optimizer-00000.safetensors", Path.unlink),
        ("checkpoint.json", lambda path: path.write_text("")),
        ("checkpoint.json", lambda path: path.write_text(path.read_text().replace('"seed": 0', '"seed": 1'))),
    ],
)
def test_a_damaged_newest_checkpoint_is_named_and_the_one_before_is_used(
    settings, finished, killed, messages, file, damage
):
    damage(NEWEST / file)
    trainer.fit(settings)
    assert f"damaged: {NEWEST / file}" in messages.text and "Resuming from step 7." in messages.text
    assert difference(finished, "run") == 0 and untimed_rows("run") == untimed_rows(finished)


def test_an_incomplete_checkpoint_does_not_count(settings, finished, killed, messages):
    (NEWEST / "checkpoint.json").unlink()
    trainer.fit(settings, "checkpoint.every_steps=10")
    assert "Resuming from step 7." in messages.text and not NEWEST.exists() and difference(finished, "run") == 0


def test_with_every_checkpoint_damaged_nothing_is_lost(settings, killed):
    for path in Path("run/checkpoints").glob("*/model-*"):
        flip_a_bit(path)
    before = contents("run")
    with pytest.raises(RunError, match="Every checkpoint is damaged"):
        trainer.fit(settings)
    assert contents("run") == before


def test_a_later_format_asks_for_an_upgrade(settings, killed):
    (NEWEST / "checkpoint.json").write_text('{"format_version": 6}')
    with pytest.raises(UserError, match=r"format version 6.*Upgrade"):
        trainer.fit(settings)


def test_a_run_with_no_checkpoint_starts_again_unless_it_finished(settings, finished, killed, messages):
    shutil.rmtree("run/checkpoints")
    trainer.fit(settings, "optim.lr=0.05")
    assert "starts again" in messages.text and len(rows("run")) == len(rows(finished))
    shutil.rmtree("run/checkpoints")
    with pytest.raises(UserError, match="no checkpoint left"):
        trainer.fit(settings, "optim.lr=0.05", "train.steps=30")


def test_a_folder_with_the_users_own_files_is_not_overwritten(settings):
    Path("run").mkdir()
    Path("run/config.yaml").write_text("mine")
    with pytest.raises(UserError, match=r"has config\.yaml, which a run would overwrite"):
        trainer.fit(settings)
    assert [path.read_text() for path in Path("run").iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("folder", "message"), [("file/run", "Check the path"), ("nothing://bucket/run", "not a path or an s3")]
)
def test_a_folder_that_cannot_be_used(settings, folder, message):
    Path("file").touch()
    with pytest.raises(UserError, match=message):
        trainer.fit(settings, f"run.dir={folder}")


@pytest.mark.parametrize("name", ["run-v1", "run-v2"])
def test_a_stored_run_resumes(messages, name):
    """Cut at step 5; the first is by ZeRO-3 on two processes. Never make them again: they stand for users' runs."""
    shutil.copytree(ROOT / "tests/stored" / name, "run")
    trainer.fit("run/config.yaml", "run.dir=run", "backend.strategy=auto", "backend.processes=auto")
    assert "Resuming from step 5." in messages.text
    assert difference(load_file(ROOT / f"tests/stored/{name}-unbroken.safetensors"), "run") < 1e-5
    assert [row["step"] for row in rows("run")] == [2, 4, 6, 8, 10, 12]


def test_a_version_1_run_keeps_its_labels_decoding_and_crops():
    stored_images.write_set()
    shutil.copytree(ROOT / "tests/stored/run-v1-images", "run")
    result = trainer.fit(stored_images.SETTINGS, "run.dir=run")
    assert difference(load_file(ROOT / "tests/stored/run-v1-images-unbroken.safetensors"), "run") < 1e-6
    assert answer("eval", "run")["val_loss"] == pytest.approx(result.summary["val_loss"]) == pytest.approx(1.050614)
    for model in ("run", ROOT / "tests/stored/run-v1-images-unbroken.safetensors"):
        assert trainer.load(model).predict("set/batch_0/0.pgm")[0].top == [
            ("batch_1", pytest.approx(0.758846, abs=1e-5))
        ]
    new = trainer.fit(stored_images.SETTINGS, "run.dir=new")
    assert new.summary["classes"] == ["0", "1", "2"] and trainer.load(new).preprocessing.full_depth


def test_a_version_1_run_keeps_the_cosine_that_its_deepspeed_file_was_given():
    shutil.copytree(ROOT / "tests/stored/run-v1", "run")
    Path("ds.json").write_text('{"optimizer": {"type": "AdamW"}}')
    config = yaml.safe_load(Path("run/config.yaml").read_text()) | {"schedule": {"warmup_steps": 2}}
    config["backend"] = {"precision": "fp32", "device": "cpu", "deepspeed_config": "ds.json"}
    for _ in range(2):
        trainer.fit(config)
        assert difference(load_file(ROOT / "tests/stored/run-v1-unbroken.safetensors"), "run") < 1e-5


def test_a_stored_version_3_run_resumes_with_its_shared_weights_scheduler_and_callback(messages):
    shutil.copytree(ROOT / "tests/stored/run-v3", "run")
    result = trainer.fit("run/config.yaml", "backend.strategy=auto", "backend.processes=auto")
    assert "Resuming from step 5." in messages.text and result.summary["steps_seen"] == 12
    assert difference(load_file(ROOT / "tests/stored/run-v3-unbroken.safetensors"), "run") < 1e-5


@pytest.mark.parametrize(
    ("stored", "settings", "unbroken"),
    [
        *(("run-v3-sets", own, f"run-v3-{name}") for name, own in stored_sets.VERSION_3.items()),
        ("run-v4", stored_sets.VERSION_4, "run-v4"),
        ("run-v5", stored_sets.VERSION_4, "run-v4"),
    ],
)
def test_the_same_command_finds_a_stored_run_and_reads_its_data_as_it_began(messages, stored, settings, unbroken):
    stored_sets.write_sets()
    shutil.copytree(ROOT / "tests/stored" / stored, "runs")
    result = trainer.fit(settings)
    assert "Resuming from step 2." in messages.text
    assert difference(load_file(ROOT / f"tests/stored/{unbroken}-unbroken.safetensors"), result.dir) < 1e-6
    assert answer("eval", result.dir)["val_loss"] == pytest.approx(result.summary["val_loss"])
    assert trainer.fit(settings).summary == result.summary


def test_folds_that_version_3_began_are_finished_by_its_rules():
    stored_sets.write_sets()
    shutil.copytree(ROOT / "tests/stored/run-v3-folds", "run")
    trainer.fit(stored_sets.FOLDS, "run.dir=run")
    assert difference(load_file(ROOT / "tests/stored/run-v3-folds-unbroken.safetensors"), "run/fold-2") < 1e-6


def test_a_new_run_from_the_config_yaml_of_version_3_gives_that_releases_weights():
    """It has BatchNorm, augmentation, accumulation and a hold-out."""
    result = trainer.fit(ROOT / "tests/stored/config-v3.yaml", "run.dir=run")
    assert difference(load_file(ROOT / "tests/stored/config-v3-unbroken.safetensors"), result.dir) < 1e-6
