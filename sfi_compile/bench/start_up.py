"""A process's first call of `generate`, with empty and with full compile caches."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from sfi_compile import generate
from sfi_compile.bench.job import Job
from sfi_compile.bench.timing import SAMPLING, progress, wall_seconds
from sfi_compile.evaluation.results import tabulate

_PROMPT_TOKENS = 32
_NEW_TOKENS = 3  # from the prefill, from a step that compiles, and from one that is captured
_PROCESSES = {"cold_seconds": "cold", "second_process_seconds": "second process"}


def measure(job: Job) -> Iterator[dict[str, Any]]:
    result: dict[str, Any] = {"prompt_tokens": _PROMPT_TOKENS, "rows": []}
    for exact in (False, True):
        progress(f"the start-up of {'exact mode' if exact else 'generate'}")
        row: dict[str, Any] = {"exact": exact}
        settings = {"exact": exact, "options": {"compiler": job.config.compiler}, "eos_token_id": None, **SAMPLING}
        with tempfile.TemporaryDirectory() as caches:
            for name in _PROCESSES:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    row[name] = pool.submit(_first_call, job.load_model, settings, caches).result()
        result["rows"].append(row)
        yield result


def _first_call(load_model: Callable[[], Any], settings: dict[str, Any], caches: str) -> float:
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{caches}/inductor", TRITON_CACHE_DIR=f"{caches}/triton")
    model = load_model()
    ids = torch.arange(_PROMPT_TOKENS, device=model.device)[None]
    return wall_seconds(lambda: generate(model, ids, None, _NEW_TOKENS, progress=False, **settings), model.device)


def table(result: dict[str, Any]) -> str:
    lines = []
    for row in result["rows"]:
        times = {heading: f"{row[name]:.1f}" for name, heading in _PROCESSES.items()}
        lines.append({"": "exact mode" if row["exact"] else "generate", **times})
    return tabulate(f"Seconds for a loaded model's first {_NEW_TOKENS} tokens", lines)
