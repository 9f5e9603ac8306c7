"""A prompt's time to its first token, and the part of it in attention: each preset beside a dense prefill."""

import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sfi_compile import Config, generate, report
from sfi_compile.bench import timing
from sfi_compile.bench.job import Job, short, text_rows
from sfi_compile.checks import check_choice, checked_number
from sfi_compile.config import MODEL_DTYPE
from sfi_compile.evaluation.policies import DENSE, is_custom, preset_config
from sfi_compile.evaluation.readers import free_memory
from sfi_compile.evaluation.results import PREFILL_SHARE, options_of, share_cells, tabulate
from sfi_compile.instruments import OwnLoop, sampled_prefill
from sfi_compile.models.config import attention_shape

_PRESETS = ("default", "fast")
_TURNS, _SHORT_TURNS = 3, 15  # the latter where nothing is sampled, and a small difference is to be told from noise
_HALVINGS, _LOG_LIMITS = 9, (-9.0, -2.0)  # of the search for a limit, to base 10


def measure(job: Job) -> Iterator[dict[str, Any]]:
    for name in job.flags.policies:
        check_choice("policy", name, (*_PRESETS, "paper", "fp8"))
    configs = {name: preset_config(name, job.options) for name in _PRESETS if name in job.flags.policies}
    configs |= {"custom": job.config} if is_custom(job.options) else {}
    if not configs:
        raise ValueError(f"--policies must name one of {', '.join(_PRESETS)}.")
    if (held := job.flags.prefill_share) is not None:
        checked_number("--prefill-share", held, 0, 1)
    sizes = job.sizes("1x1K,1x16K,1x64000", "1x1K")
    if any(size.batch > 1 for size in sizes):
        raise ValueError("A prefill is timed for one row, so each of --sizes must start with 1x.")
    job.check_size(1, max(size.context for size in sizes) + 1)
    model, rows = job.load_model(), list[dict[str, Any]]()
    for _, context, _ in sizes:
        for text, prompt in _prompts(job, model, context).items():
            timing.progress(f"{short(context)} tokens of {text}")
            free_memory()
            own = {name: _held_to(held, model, prompt, each) if held else each for name, each in configs.items()}
            rows.append({"context": context, "text": text, **_row(job, model, prompt, own)})
            yield {"held_share": held, "rows": rows}


def _prompts(job: Job, model: Any, context: int) -> dict[str, list[int]]:
    """The text, or on a checkpoint the tasks' documents, since what is read depends on what is written."""
    if job.is_random or job.flags.tasks == "none" or not sampled_prefill(job.config, model, context):
        return {"text": text_rows(job.ids, 1, context)[0].tolist()}
    plan = job.plan([job.config], context=context, steps=1, samples=1)
    return {each.trials[0].task: each.tokens[:context] for each in plan.documents}


def _row(job: Job, model: Any, prompt: list[int], configs: dict[str, Config]) -> dict[str, Any]:
    configs = {DENSE: replace(job.config, prefill="dense"), **configs}
    is_sampled = any(sampled_prefill(each, model, len(prompt)) for each in configs.values())
    ids, policies = torch.tensor([prompt], device=job.device), {}
    loop, requests = OwnLoop(model, job.config.compiler), {}
    dtypes = {name: loop.cache_dtype_for(each, job.flags.cache_dtype) for name, each in configs.items()}
    dtypes[DENSE] = MODEL_DTYPE
    for name, config in configs.items():
        requests[name] = partial(generate, model, ids, torch.ones_like(ids), 1, config, cache_dtype=dtypes[name])
    for name, config in configs.items():
        with report() as counts:
            first = timing.wall_seconds(requests[name], job.device)
        policies[name] = {
            "options": options_of(config),
            "cache_dtype": dtypes[name],
            "first_seconds": first,
            PREFILL_SHARE: counts.prefill_read_share,
        }
    turns = [
        [timing.wall_seconds(request, job.device) for request in requests.values()]
        for _ in range(_TURNS if is_sampled or not job.on_gpu else _SHORT_TURNS)
    ]
    for (name, config), seconds in zip(configs.items(), zip(*turns, strict=True), strict=True):
        policies[name]["seconds"] = statistics.median(seconds)
        if is_sampled:
            policies[name]["attention_seconds"], layers = _attention_seconds(model, prompt, config, dtypes[name])
    cudnn = _cudnn_seconds(job, len(prompt), layers) if is_sampled and job.on_gpu else None
    return {"cudnn_seconds": cudnn, "policies": policies}


def _attention_seconds(model: Any, prompt: list[int], config: Config, cache_dtype: str) -> tuple[float, int]:
    """The time of attention with its probes, draws and writes, and the layers: all but the last, which does less."""
    loop, spans = OwnLoop(model, config.compiler, cache_dtype), list[tuple[Any, Any]]()
    on_gpu, layers = loop.decoder.device.type == "cuda", max(len(loop.decoder.spec.sites) - 1, 1)

    def now() -> Any:
        return torch.cuda.current_stream().record_event(torch.cuda.Event(True)) if on_gpu else time.perf_counter()

    def timed(attend: Callable[..., Tensor], site: int, *arguments: Any) -> Tensor:
        start, output = now(), attend(site, *arguments)
        if site < layers:
            spans.append((start, now()))
        return output

    loop.around_attention = lambda attend: partial(timed, attend)
    loop.prefill([prompt], 1, config)
    timing.idle_time(loop.decoder.device)
    seconds = sum(start.elapsed_time(end) / 1000 if on_gpu else end - start for start, end in spans)
    return seconds, layers


def _cudnn_seconds(job: Job, length: int, layers: int) -> float | None:
    """The time of one causal call a layer, on random data. None if cuDNN does not take it."""
    query_heads, heads, size = attention_shape(job.model_config)
    query, keys, values = [
        torch.randn(1, each, length, size, dtype=job.dtype, device=job.device) for each in (query_heads, heads, heads)
    ]
    attend = partial(F.scaled_dot_product_attention, query, keys, values, is_causal=True, enable_gqa=True)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            attend()
        except RuntimeError:
            return None
        return timing.wall_seconds(lambda: [attend().shape for _ in range(layers)], job.device)


def _held_to(share: float, model: Any, prompt: list[int], config: Config) -> Config:
    """The config with the limit at which that prompt's prefill reads at least that share, and little more."""
    (low, high), loop = _LOG_LIMITS, OwnLoop(model, config.compiler)
    for _ in range(_HALVINGS if sampled_prefill(config, model, len(prompt)) else 0):
        with report() as counts:
            loop.prefill([prompt], 1, replace(config, prefill_limit=10 ** (middle := (low + high) / 2)))
        low, high = (middle, high) if counts.prefill_read_share >= share else (low, middle)
    return replace(config, prefill_limit=10**low)


def table(result: dict[str, Any]) -> str:
    lines = []
    for row in result["rows"]:
        for name, own in row["policies"].items():
            cells = {"tokens": short(row["context"]), "of": row["text"], "prefill": name}
            cells["first token, s"] = f"{own['seconds']:.3f}"
            cells["over dense"] = f"{row['policies'][DENSE]['seconds'] / own['seconds']:.2f}×"
            if "attention_seconds" in own:
                cells["attention, s"] = f"{own['attention_seconds']:.3f}"
            if row["cudnn_seconds"]:
                cells["over cuDNN"] = f"{row['cudnn_seconds'] / own['attention_seconds']:.2f}×"
            lines.append(cells | share_cells(own))
    return tabulate("A row's prefill in sfi_compile.generate", lines, name_columns=3)
