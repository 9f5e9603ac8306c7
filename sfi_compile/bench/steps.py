"""Calls of a compiled model, as from a user's own loop: SFI, tuned dense, and transformers' own compiled path."""

import statistics
from dataclasses import replace
from typing import Any

import torch

from sfi_compile import Config
from sfi_compile.bench.dense import DENSE_STEPS, OWN_KERNEL, UNMASKED_SDPA, dense_config, sdpa_over
from sfi_compile.bench.models import ModelSource
from sfi_compile.bench.pacing import Pacer, Timing, at_slow_share
from sfi_compile.bench.timing import progress
from sfi_compile.bench.workload import Workload
from sfi_compile.evaluation.results import format_table, options_of
from sfi_compile.instruments import CompiledModel, forced_flags

_SFI, _TRANSFORMERS = "SFI", "transformers, static cache"


def measure(workload: Workload, steps: int, config: Config, slow_share: float) -> dict[str, Any]:
    result = _time_sfi(workload, steps, config, slow_share)
    dense_steps = min(steps, DENSE_STEPS)
    dense = _time_tuned_dense(workload, dense_steps, config)
    times = {_SFI: result.pop("milliseconds"), **dense, _TRANSFORMERS: _time_transformers(workload, dense_steps)}
    return {
        "batch": workload.batch,
        "context": workload.context,
        "layers": len(workload.cache.layers),
        "timed_steps": steps,
        "options": options_of(config),
        "cache_bytes": workload.cache_bytes,
        **result,
        "baseline": min(dense, key=dense.__getitem__),
        "rows": [{"name": name, "milliseconds": time} for name, time in times.items()],
    }


def _compile(workload: Workload, config: Config) -> CompiledModel:
    workload.cache.rewind(workload.context)
    return CompiledModel(workload.cache, replace(config, **workload.trigger_option), _fed(workload)[0])


def _fed(workload: Workload) -> list[torch.Tensor]:
    columns = workload.tokens[:, workload.context :].split(1, 1)
    return [column.clone(memory_format=torch.contiguous_format) for column in columns]


def _time(workload: Workload, model: Any, steps: int, rate: float = 0) -> Timing:
    workload.cache.rewind(workload.context)
    pacer = Pacer(steps, workload.device, rate)
    for tokens in _fed(workload)[: pacer.calls - 1]:
        pacer.before_step(forced_flags(workload.cache) if pacer.step == 0 else ())
        model(tokens, **workload.cache.keywords)
    pacer.before_step()
    return pacer.timing


def _time_sfi(workload: Workload, steps: int, config: Config, slow_share: float) -> dict[str, Any]:
    progress("SFI")
    compiled = _compile(workload, config)

    def run(rate: float) -> Timing:
        return _time(workload, compiled.model, steps, rate)

    unseeded = run(0)
    timing = at_slow_share(run, slow_share, unseeded)
    return {
        "milliseconds": statistics.median(run(timing.trip_rate).milliseconds for _ in range(3)),
        "slow_share": timing.slow_share,
        "slow_share_without_seeded_trips": unseeded.slow_share,
        "kv_read_share": timing.kv_read_share,
        "bytes_read_share": timing.bytes_read_share,
        "state_bytes": compiled.state_bytes,
    }


def _time_tuned_dense(workload: Workload, steps: int, config: Config) -> dict[str, float]:
    progress("tuned dense")
    compiled = _compile(workload, dense_config(config))
    times = {OWN_KERNEL: _time(workload, compiled.model, steps).milliseconds}
    compiled.restart(dense_config(config), sdpa_over(workload.context))
    return times | {UNMASKED_SDPA: _time(workload, compiled.model, steps).milliseconds}


def _time_transformers(workload: Workload, steps: int) -> float:
    """As `generate` runs a static cache: with Inductor and CUDA graphs on a GPU, and uncompiled elsewhere."""
    progress("transformers")
    on_gpu = workload.device.type == "cuda"
    model = torch.compile(workload.model, mode="reduce-overhead") if on_gpu else workload.model
    return _time(workload, model, steps).milliseconds


def table(result: dict[str, Any], source: ModelSource) -> str:
    times = {row["name"]: row["milliseconds"] for row in result["rows"]}
    rows = [["", "ms", "over tuned dense", "over transformers"]]
    for name, time in times.items():
        speed_ups = (f"{times[baseline] / time:.2f}×" for baseline in (result["baseline"], _TRANSFORMERS))
        rows.append([name, f"{time:.2f}", *speed_ups])
    weights = "random weights and cache" if source.is_random else "real weights"
    shares = "Slow share {slow_share:.1%}, KV read share {kv_read_share:.1%}, bytes read share {bytes_read_share:.1%}."
    if result["slow_share"] > result["slow_share_without_seeded_trips"]:
        shares += (
            " The schedule and the guard give {slow_share_without_seeded_trips:.1%}; the rest is seeded guard trips."
        )
    state_share = result["state_bytes"] / result["cache_bytes"]
    return "\n".join(
        [
            f"Whole step: {source.name} ({weights}), " + "{layers} layers, batch {batch} × {context}".format(**result),
            format_table(rows),
            f"Tuned dense is the faster dense row ({result['baseline']}).",
            shares.format(**result),
            f"State, scratch and sketch: {result['state_bytes'] / 1e6:.0f} MB, {state_share:.2%} of the KV cache.",
        ]
    )
