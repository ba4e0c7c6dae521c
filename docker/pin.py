"""Writes docker/constraints.txt: the versions in this environment of all that the image installs.

Usage: python docker/pin.py
"""

from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def needed(requirement: Requirement, seen: set[tuple[str, str]]) -> set[tuple[str, str]]:
    name = canonicalize_name(requirement.name)
    for extra in ("", *requirement.extras):
        if (name, extra) not in seen:
            seen.add((name, extra))
            for other in map(Requirement, metadata.requires(name) or ()):
                if other.marker is None or other.marker.evaluate({"extra": extra}):
                    needed(other, seen)
    return seen


if __name__ == "__main__":
    names = sorted({name for name, _ in needed(Requirement("portable-trainer[all]"), set())} - {"portable-trainer"})
    # Without a local part such as +cu130, one pin fits both variants.
    pins = [f"{name}=={metadata.version(name).partition('+')[0]}" for name in names]
    Path(__file__).with_name("constraints.txt").write_text("\n".join(["# Written by docker/pin.py.", *pins, ""]))
