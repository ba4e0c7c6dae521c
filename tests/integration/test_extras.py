"""An installation without the extras trains, and names the install command for what needs one."""

import json
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support.runs import ROOT, command, succeed
from trainer.utils.extras import EXTRAS

NEEDING = {
    "export": [["export", "run", "--out", "a.onnx"], ["export", "run", "--int8", "--out", "a.pt2"]],
    "plots": [["data", "show", "digits"], ["profile", "digits", "--lr"]],
    "science": [["train", f"data.source={name}"] for name in ("a.h5", "a.nc", "one_tiff")],
    "datasets": [["train", "data.source=a.parquet", f"data.stream={stream}"] for stream in ("true", "false")],
    "text": [["train", "sft", "data.source=a.jsonl"], ["data", "show", "dpo", "data.source=a.jsonl"]],
    "sweep": [["sweep", "digits", "--search", "optim.lr=0.01:0.1"]],
    "nasbench": [["train", "digits", "model.name=nasbench101", "model.args={table: a.tfrecord, rank: 1}"]],
}
PLAIN = [["train", "digits", "train.steps=2", "run.dir=run"], ["eval", "run"], ["export", "run", "--out", "b.pt2"]]
# None in sys.modules makes Python act as if the package were not installed.
SCRIPT = """
import json, sys
blocked, commands = json.loads(sys.argv[1])
sys.modules.update(dict.fromkeys(blocked))
from support.runs import in_this_process
print(json.dumps([in_this_process(*words) for words in commands]))
"""


def _write_inputs():
    import h5py
    import netCDF4
    import pyarrow
    from pyarrow import parquet

    with h5py.File("a.h5", "w") as file:
        file["images"], file["labels"] = np.zeros((4, 8, 8), np.uint8), np.arange(4) % 2
    netCDF4.Dataset("a.nc", "w", format="NETCDF3_CLASSIC").close()
    parquet.write_table(pyarrow.table({"image": [b"x"], "label": [0]}), "a.parquet")
    Path("a.jsonl").write_text('{"prompt": "a", "chosen": "b", "rejected": "c"}\n')
    # One TIFF among many images must not be left out as unreadable.
    for number in range(200):
        (folder := Path(f"one_tiff/{number % 2}")).mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), number).save(folder / f"{number}.{'png' if number else 'tif'}")


@pytest.mark.slow
def test_without_the_extras_a_run_works_and_the_rest_names_the_install_command():
    _write_inputs()
    needing = [(extra, words) for extra, commands in NEEDING.items() for words in commands]
    blocked = [module for modules in EXTRAS.values() for module in modules]
    arguments = json.dumps([blocked, PLAIN + [words for _, words in needing]])
    endings = json.loads(succeed("-c", SCRIPT, arguments, program=[sys.executable]).stdout)
    assert [status for status, *_ in endings[: len(PLAIN)]] == [0] * len(PLAIN), endings
    for (extra, words), (status, _, errors) in zip(needing, endings[len(PLAIN) :], strict=True):
        assert status == 2 and f'pip install "portable-trainer[{extra}]"' in errors, (words, errors)


def test_each_extra_installs_the_modules_that_it_is_named_for_and_all_names_them():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras, owners = project["optional-dependencies"], packages_distributions()
    for extra, modules in EXTRAS.items():
        listed = {re.match(r"[\w-]+", requirement)[0].lower() for requirement in extras[extra]}
        assert {owners[module][0].lower().replace("_", "-") for module in modules} == listed
    assert extras["all"] == [
        f"portable-trainer[{','.join(sorted(extras.keys() - {'all', 'examples', 'bench', 'dev'}))}]"
    ]
    assert len(project["dependencies"]) <= 32


def test_onnx_runtime_is_told_to_send_no_telemetry_before_it_is_imported(monkeypatch):
    script = """
import os, sys
def stop_at_the_import(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        os._exit(0 if os.environ.get("ORT_DISABLE_TELEMETRY") == "1" else 3)
sys.addaudithook(stop_at_the_import)
import trainer
trainer.load(sys.argv[1])
os._exit(4)
"""
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    assert command("-c", script, ROOT / "tests/stored/export-v2.onnx", program=[sys.executable]).returncode == 0
