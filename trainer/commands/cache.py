"""`trainer cache`: what the cache holds, and clearing it."""

import time
from typing import Any

from trainer.commands.tables import table
from trainer.config.data import DataConfig
from trainer.storage.cache import cache_folder
from trainer.storage.eviction import cache_limit, entries
from trainer.utils import printable


def describe_cache(config: DataConfig, clear: bool) -> dict[str, Any]:
    found = entries(root := cache_folder(config))
    kept = [entry for entry in found if not (clear and entry.remove())]
    return {
        "folder": str(root),
        "limit_bytes": cache_limit(config, kept),
        "removed_bytes": sum(entry.bytes for entry in found) - sum(entry.bytes for entry in kept),
        "entries": [
            {"name": str(one.path.relative_to(root)), "bytes": one.bytes, "used": one.used, "in_use": one.is_in_use}
            for one in reversed(kept)
        ],
    }


def cache_as_text(found: dict[str, Any]) -> str:
    def used(entry: dict[str, Any]) -> str:
        return "in use" if entry["in_use"] else time.strftime("%Y-%m-%d %H:%M", time.localtime(entry["used"]))

    rows = [[entry["name"], f"{entry['bytes'] / 2**20:,.1f}", used(entry)] for entry in found["entries"]]
    total = sum(entry["bytes"] for entry in found["entries"])
    lines = [*table([["entry", "MB", "last used"], *rows]), ""] if rows else []
    lines += [f"Removed {found['removed_bytes'] / 2**20:,.1f} MB."] if found["removed_bytes"] else []
    return "\n".join(
        [*lines, printable(f"{total / 2**20:,.1f} of {found['limit_bytes'] / 2**20:,.0f} MB in {found['folder']}")]
    )
