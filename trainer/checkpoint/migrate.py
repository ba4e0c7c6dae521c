"""Turns what earlier releases stored into today's form. No other module knows an earlier format.

A stored run must resume to the same result. So where a release changes what a default does, the earlier behaviour
gets a named setting, and a function here gives that setting to the runs that began before the change. The functions
take and return plain dicts, so that reading a config can use them without torch.
"""

from collections.abc import Mapping
from typing import Any

RETIRED_KEYS = ("data.compat", "data.rules")

# The shipped configs that have been retuned, as they were. The command that began a run with one still resumes it.
EARLIER_RECIPES = {
    "finetune": {
        "augment": {"crop_scale": [0.35, 1.0], "policy": "trivialaugment"},
        "model": {"name": "timm/resnet18.a1_in1k", "pretrained": True},
        "optim": {"name": "adamw", "lr": 1e-2, "backbone_lr": 5e-4, "weight_decay": 0.05, "decay_bias_and_norm": False},
        "schedule": {"name": "cosine", "warmup_epochs": 1},
        "train": {"epochs": 20, "batch_size": 16, "label_smoothing": 0.1},
    }
}

_NUMERICS_BEFORE_4 = {"backend.batchnorm": "torch", "backend.convolution": "torch"}
_ANY_RUN_BEFORE_4 = {"run.checks": False, "checkpoint.extra_state": False, **_NUMERICS_BEFORE_4}
_SOURCE_BEFORE_4 = {
    "data.split_by": "position",
    "data.archives": "plain",
    "data.spellings": "exact",
    "data.min_val_classes": 0,
    "data.alpha": "drop",
}
_SOURCE_BEFORE_3 = {
    "data.decoder": "pillow",
    "data.folders_first": True,
    "augment.square_crops": True,
    "task.kind": "multiclass",
}


def _settings_of(config: Mapping[str, Any], version: int, has_source: bool) -> dict[str, Any]:
    """Returns the settings that make today's code behave as it did for a run of this format version."""
    if version >= 4:
        return {}
    settings = dict(_ANY_RUN_BEFORE_4)
    if config.get("distill.model"):
        settings["distill.match_classes"] = False
    if has_source:
        settings |= _SOURCE_BEFORE_4 | (_SOURCE_BEFORE_3 if version < 3 else {})
    chosen = [key for key in ("data.alpha", "task.kind") if config.get(key, "auto") != "auto"]
    return {key: value for key, value in settings.items() if key not in chosen}


def migrate_config(values: Mapping[str, Any]) -> dict[str, Any]:
    """Migrates one layer of a config, such as a stored config.yaml, which is given by dotted keys.

    A new run from the file of version 3 gets that version's arithmetic, and so its weights. It reads and splits its
    data by today's rules, which differ only where the earlier ones gave a wrong result.
    """
    config, compat, rules = dict(values), values.get("data.compat"), values.get("data.rules")
    # A stored file has every key. Before version 3 this one was true by default, even with the user's own datasets.
    if config.get("data.screen") is True and "run.lease_seconds" in config and "data.source" not in config:
        del config["data.screen"]
    if not isinstance(compat, bool):
        return config
    config = {key: value for key, value in config.items() if key not in RETIRED_KEYS}
    if compat or rules == 3:
        return config | _settings_of(config, 2 if compat else 3, compat or "data.source" in config)
    return config if rules else _NUMERICS_BEFORE_4 | config


def migrate_record(record: Mapping[str, Any]) -> dict[str, Any]:
    """Migrates the content of a run.json of version 4 or earlier."""
    config, data, has_source = dict(record["config"]), record["data"], record["preprocessing"] is not None
    # A later release rewrites the record as it resumes the run, so its keys tell more than its format version does.
    compat, rules = config.pop("data.compat", has_source), config.pop("data.rules", 3)
    kept = _settings_of(config, 2 if compat else rules, has_source) | {"task.measure": False}
    if compat and config["augment.flip"] is False:  # that was the automatic choice for small photos
        kept["augment.flip"] = False
    is_version_1, split = "split" not in record, record.get("split")
    if not split and has_source and "val" in data and config["data.holdout"]:
        samples = data["train"]["samples"] + data["val"]["samples"]
        split = {"share": config["data.holdout"], "samples": samples, "classes": record["classes"]}
        split["fingerprint"] = data["val"]["fingerprint"]
    # Version 1 gave a cosine schedule to a DeepSpeed file without a scheduler, which now gets a constant one.
    had_cosine = config["schedule.name"] == "cosine" and (is_version_1 or "schedule.name" in record["automatic"])
    absent = {"data.modality": "images"} | ({"data.screen": True, "data.stream": False} if has_source else {})
    return {
        **record,
        "config": absent | config | kept,
        "automatic": [key for key in record["automatic"] if key != "schedule.name"],
        "kept": kept,
        "stands_for": {"schedule.name": "constant"} if had_cosine else {},
        "split": split,
        "knows_test_split": not is_version_1,
        "preprocessing": migrate_preprocessing(record["preprocessing"]),
    }


def migrate_preprocessing(recorded: Any) -> Any:
    """Migrates the preprocessing of a run, a weights file or an export. Before version 3, Pillow read every image."""
    is_of_images = isinstance(recorded, dict) and "image_size" in recorded
    return {"pillow_only": True} | recorded if is_of_images else recorded
