"""`abut devices` and `abut cache`: what this machine has."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from abut.backends import cache, registry
from abut.cli import terminal


def devices() -> dict[str, Any]:
    with terminal.working("Looking for devices"):
        present = [asdict(device) for device in registry.devices()]
        return {"devices": present, "missing": registry.missing_devices()}


def show_devices(result: dict[str, Any]) -> None:
    present = [
        [one["name"], "software" if one["is_software"] else "ready", one["description"]]
        for one in result["devices"]
    ]
    missing = [[kind, "missing", reason] for kind, reason in result["missing"].items()]
    terminal.table(["Device", "State", "Details"], present + missing)


def kernel_cache(clear: bool) -> dict[str, Any]:
    removed = cache.entries() if clear else []
    for entry in removed:
        entry.unlink(missing_ok=True)
    sizes = [entry.stat().st_size for entry in cache.entries()]
    return {
        "folder": str(cache.folder()),
        "kernels": len(sizes),
        "bytes": sum(sizes),
        "limit_bytes": cache.LIMIT_BYTES,
        "removed": len(removed),
    }


def show_cache(result: dict[str, Any]) -> None:
    if result["removed"]:
        terminal.say(f"Removed {result['removed']} kernels.")
    terminal.say(
        f"{result['folder']} holds {result['kernels']} kernels: "
        f"{terminal.size(result['bytes'])} of at most {terminal.size(result['limit_bytes'])}."
    )
