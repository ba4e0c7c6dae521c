"""Configs of earlier releases, turned into the explicit settings of today."""

import pytest
import yaml

from support.runs import ROOT
from trainer.checkpoint.migrate import RETIRED_KEYS
from trainer.config import load_config
from trainer.errors import UserError

STORED_CONFIGS = sorted((ROOT / "tests/stored").rglob("config*.yaml"))


@pytest.mark.parametrize("path", STORED_CONFIGS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_every_stored_config_loads_with_its_own_values(path):
    stored, config = yaml.safe_load(path.read_text()), load_config([str(path)])
    assert (config.seed, config.optim.lr) == (stored["seed"], stored["optim"]["lr"])
    assert config.train.batch_size == stored["train"]["batch_size"]


def test_compat_becomes_the_settings_that_it_stood_for():
    config = load_config(["data.source=uci-digits", "data.compat=true"])
    assert (config.data.decoder, config.data.folders_first, config.augment.square_crops) == ("pillow", True, True)
    assert (config.task.kind, config.data.split_by, config.backend.batchnorm) == ("multiclass", "position", "torch")
    assert not {key.partition(".")[2] for key in RETIRED_KEYS} & config.data.model_dump().keys()


def test_a_new_run_from_a_version_3_file_keeps_its_arithmetic_and_gets_the_safe_rules():
    config, plain = load_config([str(ROOT / "tests/stored/config-v3.yaml")]), load_config([])
    assert config.backend.batchnorm == "torch" != plain.backend.batchnorm
    assert config.run.checks and config.data.split_by == plain.data.split_by


def test_a_mistyped_compat_is_refused():
    with pytest.raises(UserError, match="compat"):
        load_config(["data.compat=perhaps"])
