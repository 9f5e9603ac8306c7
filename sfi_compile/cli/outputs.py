"""What the commands write."""

import json
from pathlib import Path
from typing import Any


def describe_setting(setting: dict[str, Any]) -> str:
    packages = ", ".join(f"{name} {version}" for name, version in setting["packages"].items())
    return f"{setting['device']}, {setting['dtype']}, {packages}"


def check_writable(path: Path | None) -> None:
    """Before the work, so that a typing slip does not cost a whole run."""
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise ValueError(f"Cannot write {path}: it must be a file in a folder that exists.")


def write_json(path: Path | None, results: dict[str, Any]) -> None:
    if path:
        path.write_text(json.dumps(results, indent=2) + "\n")
