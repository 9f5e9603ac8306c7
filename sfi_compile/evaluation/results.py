"""What the results of `sfi eval` and `sfi bench` have in common."""

import platform
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import torch

from sfi_compile import Config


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


def options_of(config: Config) -> dict[str, Any]:
    options = {name: value for name, value in vars(config).items() if name not in ("tokenizer", "boundary_ids")}
    if not isinstance(config.selector, str):
        options["selector"] = getattr(config.selector, "__name__", repr(config.selector))
    return options
