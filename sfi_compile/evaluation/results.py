"""What the results of `sfi eval` and `sfi bench` have in common."""

import json
import platform
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from sfi_compile import Config

FORMAT_VERSION = 2
SHARES = {"slow_share": "slow", "kv_read_share": "KV read", "bytes_read_share": "bytes read"}  # and their headings
PREFILL_SHARE = "prefill_read_share"


def format_table(rows: Sequence[Sequence[str]], name_columns: int = 1) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = [str.ljust if index < name_columns else str.rjust for index in range(len(widths))]
    return "\n".join(
        "  ".join(align(cell, width) for align, cell, width in zip(aligns, row, widths, strict=True)) for row in rows
    )


def tabulate(title: str, rows: Sequence[dict[str, str]], name_columns: int = 1) -> str:
    """A table of rows that map headings to cells. A row may lack some."""
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    cells = [[row.get(heading, "") for heading in headings] for row in rows]
    return f"{title}\n{format_table([headings, *cells], name_columns)}"


def share_cells(row: dict[str, Any]) -> dict[str, str]:
    headings = SHARES | ({PREFILL_SHARE: "prefill read"} if row.get(PREFILL_SHARE, 1) < 1 else {})
    return {heading: f"{row[name]:.1%}" for name, heading in headings.items() if name in row}


def fidelity_cells(tasks: dict[str, dict[str, float]]) -> dict[str, str]:
    """The cells for the teacher-forced tasks among `means_by_task`."""
    forced = {task: means for task, means in tasks.items() if "kl" in means}
    cells = {f"KL {task}": f"{means['kl']:.4f}" for task, means in forced.items()}
    return cells and cells | {"same top token": f"{statistics.fmean(each['top1'] for each in forced.values()):.1%}"}


def means_by_task(records: Iterable[dict[str, Any]], scores: Sequence[str]) -> dict[str, dict[str, float]]:
    """For each task, its number of trials and the mean of each of `scores` that it has."""
    groups = defaultdict(list)
    for record in records:
        groups[record["task"]].append({name: record[name] for name in scores if name in record})
    return {task: {"trials": len(group), **averaged(group)} for task, group in groups.items()}


def averaged(records: Sequence[dict[str, float]], average: Any = statistics.fmean) -> dict[str, float]:
    return {name: average([record[name] for record in records]) for name in records[0]}


def setting_of(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    return {
        "version": FORMAT_VERSION,
        "device": torch.cuda.get_device_name(device) if on_gpu else f"{platform.machine()} CPU",
        "dtype": str(dtype).removeprefix("torch."),
        "packages": {name: metadata.version(name) for name in ("torch", "transformers", *["triton"] * on_gpu)},
    }


def options_of(config: Config) -> dict[str, Any]:
    options = {name: value for name, value in vars(config).items() if name not in ("tokenizer", "boundary_ids")}
    if not isinstance(config.selector, str | None):
        options["selector"] = getattr(config.selector, "__name__", repr(config.selector))
    return options


def describe(setting: dict[str, Any]) -> str:
    packages = ", ".join(f"{name} {version}" for name, version in setting["packages"].items())
    return f"{setting['device']}, {setting['dtype']}, {packages}"


def check_writable(path: Path | None) -> None:
    """Raises before the work, so that a typing slip does not cost a whole run."""
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise ValueError(f"Cannot write {path}: it must be a file in a folder that exists.")


def write_json(path: Path | None, results: dict[str, Any]) -> None:
    if path:
        path.write_text(json.dumps(results, indent=2) + "\n")
