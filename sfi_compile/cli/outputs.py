"""Tables and JSON, as the commands write them."""

import json
import platform
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from sfi_compile.config import Config


def format_table(rows: Sequence[Sequence[str]], name_columns: int = 1) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = [str.ljust if index < name_columns else str.rjust for index in range(len(widths))]
    return "\n".join(
        "  ".join(align(cell, width) for align, cell, width in zip(aligns, row, widths, strict=True)) for row in rows
    )


def setting_of(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    return {
        "device": torch.cuda.get_device_name(device) if on_gpu else f"{platform.machine()} CPU",
        "dtype": str(dtype).removeprefix("torch."),
        "packages": {name: metadata.version(name) for name in ("torch", "transformers", *["triton"] * on_gpu)},
    }


def describe_setting(setting: dict[str, Any]) -> str:
    packages = ", ".join(f"{name} {version}" for name, version in setting["packages"].items())
    return f"{setting['device']}, {setting['dtype']}, {packages}"


def options_of(config: Config) -> dict[str, Any]:
    options = {name: value for name, value in vars(config).items() if name not in ("tokenizer", "boundary_ids")}
    if not isinstance(config.selector, str):
        options["selector"] = getattr(config.selector, "__name__", repr(config.selector))
    return options


def check_writable(path: Path | None) -> None:
    """Before the work, so that a typing slip does not cost a whole run."""
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise ValueError(f"Cannot write {path}: it must be a file in a folder that exists.")


def write_json(path: Path | None, results: dict[str, Any]) -> None:
    if path:
        path.write_text(json.dumps(results, indent=2) + "\n")
