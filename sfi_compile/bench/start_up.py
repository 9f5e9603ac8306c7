"""`sfi bench --only start-up`: a process's first call of `generate`, with empty and with full compile caches."""

import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

import sfi_compile
from sfi_compile.bench.loops import SAMPLING
from sfi_compile.bench.models import ModelSource
from sfi_compile.bench.timing import progress, wall_seconds
from sfi_compile.evaluation.results import format_table
from sfi_compile.models.config import layer_count

PROMPT_TOKENS = 32
NEW_TOKENS = 3  # from the prefill, from a step that compiles, and from one that is captured


def measure(source: ModelSource, compiler: str, device: torch.device, dtype: torch.dtype) -> Iterator[dict[str, Any]]:
    """The result so far, after each mode."""
    result: dict[str, Any] = {"layers": layer_count(source.config), "prompt_tokens": PROMPT_TOKENS, "rows": []}
    for exact in (False, True):
        progress(f"the start-up of {'exact mode' if exact else 'generate'}")
        with tempfile.TemporaryDirectory() as caches:
            cold, second = (_in_a_new_process(source, compiler, device, dtype, exact, caches) for _ in range(2))
        result["rows"].append({"exact": exact, "cold_seconds": cold, "second_process_seconds": second})
        yield result


def _in_a_new_process(*arguments: Any) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_first_call, *arguments).result()


def _first_call(
    source: ModelSource, compiler: str, device: torch.device, dtype: torch.dtype, exact: bool, caches: str
) -> float:
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{caches}/inductor", TRITON_CACHE_DIR=f"{caches}/triton")
    model, ids = source.load(device, dtype), torch.arange(PROMPT_TOKENS, device=device)[None]
    settings = {"exact": exact, "eos_token_id": None, "progress": False, **SAMPLING}
    return wall_seconds(
        lambda: sfi_compile.generate(model, ids, None, NEW_TOKENS, {"compiler": compiler}, **settings), device
    )


def table(result: dict[str, Any]) -> str:
    rows = [["", "cold", "second process"]]
    for row in result["rows"]:
        times = (f"{row[name]:.1f}" for name in ("cold_seconds", "second_process_seconds"))
        rows.append(["exact mode" if row["exact"] else "generate", *times])
    return f"Seconds for a loaded model's first {NEW_TOKENS} tokens\n{format_table(rows)}"
