"""What import-linter cannot see."""

import re
import tomllib
from importlib.metadata import packages_distributions

from support.runs import ROOT


def test_the_loop_is_short_and_names_no_backend():
    text = (ROOT / "trainer/engine/loop.py").read_text()
    assert len(text.splitlines()) <= 200
    assert not re.search(r"(?i)ddp|zero|deepspeed|fsdp|cuda|mps\b|strategy", text)


def test_only_the_backend_and_the_process_layer_import_torch_distributed():
    pattern = re.compile(r"torch\.distributed|from torch import .*distributed")
    users = {
        path.relative_to(ROOT).parts[1] for path in (ROOT / "trainer").rglob("*.py") if pattern.search(path.read_text())
    }
    assert users == {"backend", "distributed"}


def test_every_required_package_is_imported():
    def canonical(name):
        return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")

    source = "".join(path.read_text() for path in (ROOT / "trainer").rglob("*.py"))
    modules, owners = re.findall(r"^ *(?:from|import) (\w+)", source, re.MULTILINE), packages_distributions()
    used = {canonical(owner) for module in modules for owner in owners.get(module, ())}
    required = set(map(canonical, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]))
    assert required - used - {"deepspeed"} == {"turbojpeg"}  # only its C library is loaded
