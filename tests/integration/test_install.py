"""The package as users get it. Its dependencies come from the present environment, to save gigabytes."""

import json
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support.runs import ROOT, succeed

pytestmark = pytest.mark.install


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as git would hand it out, uncommitted work included."""
    copy = tmp_path_factory.mktemp("repository")
    for name in succeed("-C", ROOT, "ls-files", "-co", "--exclude-standard", program=["git"]).stdout.splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        succeed(*arguments, program=git)
    return copy


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_package_trains_from_a_shipped_config(repository, tmp_path, route, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")  # it may name the checkout
    requirement = f"git+{repository.as_uri()}"
    if route == "wheel":
        succeed("-m", "build", "--outdir", tmp_path / "dist", repository, program=[sys.executable])
        [requirement] = (tmp_path / "dist").glob("*.whl")
    home = tmp_path / "environment"
    venv.create(home, with_pip=True)
    succeed("install", "--no-deps", requirement, program=[home / "bin/pip"])
    [packages] = home.glob("lib/python*/site-packages")
    # A plain path adds that folder's packages, but not the checkout that its own .pth files point to.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    location = succeed("-c", "import trainer; print(trainer.__file__)", program=[home / "bin/python"]).stdout
    assert Path(location).is_relative_to(packages)
    result = json.loads(
        succeed("train", "digits", "backend/zero2", "train.epochs=4", program=[home / "bin/trainer"]).stdout
    )
    assert result["strategy"] == "zero2" and result["val_top1"] > 0.9
