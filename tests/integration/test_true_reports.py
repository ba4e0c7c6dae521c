"""What the log, the summary and the report say is what happened."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import trainer
from support.nets import Net
from support.runs import config_for, cut_at, in_this_process
from trainer import UserError
from trainer.config.images import AugmentConfig
from trainer.vision.models.defaults import InputDefaults
from trainer.vision.transforms.augment import resolve_augment


@pytest.fixture(scope="module")
def run(pictures, tmp_path_factory):
    best = ["checkpoint.best=val/loss", "checkpoint.best_mode=max", "checkpoint.every_steps=5", "checkpoint.keep=9"]
    return Path(trainer.fit(config_for(pictures), best, f"run.dir={tmp_path_factory.mktemp('run')}").dir)


class NanInEval(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs) * (1 if self.training else torch.nan)


def test_nan_outputs_are_never_right():
    train, val = (TensorDataset(torch.randn(8, 2), torch.zeros(8).long()) for _ in range(2))
    train.classes = list("abcdefg")
    found = trainer.fit("train.steps=1", "train.batch_size=8", model=NanInEval(2, 7), train_data=train, val_data=val)
    assert (found.summary["val_top1"], found.summary.get("val_top5", 0)) == (0, 0)


def test_a_flipped_bit_in_the_weights_is_found(run):
    content = bytearray((run / "model.safetensors").read_bytes())
    content[-9] ^= 1
    Path("model.safetensors").write_bytes(content)
    with pytest.raises(UserError, match="does not match its checksum"):
        trainer.load("model.safetensors")


def test_start_weights_that_were_replaced_are_found_on_resuming(run, pictures):
    shutil.copy(run / "model.safetensors", "start.safetensors")
    settings = [config_for(pictures), "model.weights=start.safetensors", "train.steps=4", "checkpoint.every_steps=2"]
    cut_at(2, trainer.fit(settings, "run.dir=whole").dir, "cut")
    shutil.copy("whole/model.safetensors", "start.safetensors")
    with pytest.raises(UserError, match=r"model\.weights holds other weights"):
        trainer.fit(settings, "run.dir=cut")
    Path("start.safetensors").unlink()
    assert trainer.fit(settings, "run.dir=cut").summary["steps"] == 4


def test_the_log_names_the_augmentation_and_the_config_names_no_model_that_was_not_used(pictures, messages):
    config = {key: value for key, value in config_for(pictures).items() if key != "model"}
    result = trainer.fit(config, "train.steps=4", model=Net())
    assert "augmentation pad + flip" in messages.text or "augmentation flip + pad" in messages.text
    assert "resnet18" not in Path(result.dir, "config.yaml").read_text()
    with pytest.raises(UserError, match="does not say which model"):
        trainer.load(result.dir)


def test_finetuning_flips_small_photos():
    pretrained = InputDefaults(size=224, statistics=([0.5] * 3, [0.2] * 3))
    assert resolve_augment(trainer.load_config("finetune").augment, True, pretrained, 1).flip
    assert not resolve_augment(AugmentConfig(), True, InputDefaults(), 1).flip


def test_the_report_says_that_the_best_weights_differ(run):
    best = json.loads((run / "summary.json").read_text())["best"]
    assert best["step"] != 20
    assert (
        f"The best weights differ: val/loss was {best['value']:.4g} at step {best['step']}."
        in (run / "report.html").read_text()
    )


def test_predict_never_takes_a_second_model_for_an_image(run, pictures):
    alone = in_this_process("predict", run, f"{pictures}/val/ant")[:2]
    for second in (run, run / "model.safetensors"):
        assert in_this_process("predict", run, second, f"{pictures}/val/ant")[:2] == alone


def test_a_longer_run_without_a_folder_points_to_the_shorter_one(pictures, messages):
    first = trainer.fit(config_for(pictures), "train.steps=4").dir
    trainer.fit(config_for(pictures), "train.steps=5")
    assert f"To go on from 4 steps, add run.dir={first}" in messages.text
