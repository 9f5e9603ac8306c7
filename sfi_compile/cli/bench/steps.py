"""Whole decode steps through `torch.compile`: SFI, tuned dense, and transformers' own compiled path."""

import statistics
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sfi_compile.cli.bench.models import ModelSource
from sfi_compile.cli.bench.timing import wall_seconds
from sfi_compile.cli.caches import RewindableCache
from sfi_compile.cli.outputs import format_table, options_of
from sfi_compile.config import Config
from sfi_compile.kernels.buffers import Attention
from sfi_compile.reporting import Report, report
from sfi_compile.runtime.state import CacheState

WARM_UP_STEPS = 4
_DENSE_STEPS = 32  # dense steps all cost the same, so a few are enough
_PREFILL_CHUNK = 1024
_CALIBRATION_ROUNDS = 6
_SFI, _TRANSFORMERS = "SFI", "transformers, static cache"


class Workload:
    """A model with a filled static cache, and for each row the text that comes next."""

    def __init__(
        self,
        source: ModelSource,
        text: str,
        batch: int,
        context: int,
        steps: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.batch, self.context, self.steps, self.device = batch, context, steps, device
        ids, self.trigger_option = source.tokenize(text)
        length = context + WARM_UP_STEPS + steps
        # Rows start evenly spread over the text, which repeats if it is short.
        places = torch.arange(batch)[:, None] * (len(ids) // batch) + torch.arange(length)
        tokens = torch.tensor(ids)[places % len(ids)].to(device)
        self._fed = [column.clone(memory_format=torch.contiguous_format) for column in tokens[:, context:].split(1, 1)]

        self.model = source.load(device, dtype)
        self.cache = RewindableCache(self.model, length)
        for chunk in tokens[:, : 1 if source.is_random else context].split(_PREFILL_CHUNK, 1):
            self.model.base_model(chunk, **self.cache.keywords)
        if source.is_random:
            for layer in self.cache.layers:
                layer.keys.normal_()
                layer.values.normal_()

    def compile(self, config: Config) -> tuple[Any, list[CacheState]]:
        self.cache.rewind(self.context)
        return self.cache.compile(replace(config, **self.trigger_option), self._fed[0])

    def time(
        self, model: Any, steps: int, before_step: Callable[[int], object] = lambda step: None
    ) -> tuple[float, Report]:
        """Milliseconds a step, from the start of the text and after a warm-up."""

        def decode(start: int, stop: int) -> None:
            for step in range(start, stop):
                before_step(step)
                model(self._fed[step], **self.cache.keywords)

        self.cache.rewind(self.context)
        decode(0, WARM_UP_STEPS)
        with report() as counts:
            seconds = wall_seconds(lambda: decode(WARM_UP_STEPS, WARM_UP_STEPS + steps), self.device)
        return seconds / steps * 1000, counts


def measure(workload: Workload, config: Config, slow_share: float) -> dict[str, Any]:
    result = time_sfi(workload, config, slow_share)
    dense = time_tuned_dense(workload, config)
    times = {_SFI: result.pop("milliseconds"), **dense, _TRANSFORMERS: time_transformers(workload)}
    return {
        "batch": workload.batch,
        "context": workload.context,
        "layers": len(workload.cache.layers),
        "timed_steps": workload.steps,
        "options": options_of(config),
        "cache_bytes": sum(layer.keys.nbytes + layer.values.nbytes for layer in workload.cache.layers),
        **result,
        "baseline": min(dense, key=dense.__getitem__),
        "rows": [{"name": name, "milliseconds": time} for name, time in times.items()],
    }


def time_sfi(workload: Workload, config: Config, slow_share: float) -> dict[str, Any]:
    """Seeded trips reset ages and so shift the schedule, which is why their rate is found by trial."""
    _progress("SFI")
    compiled, states = workload.compile(config)
    generator = torch.Generator().manual_seed(0)
    overrides = [state.buffers.heads.forced for state in states]
    draws = [torch.rand(WARM_UP_STEPS + workload.steps, *flags.shape, generator=generator) for flags in overrides]

    def run(rate: float) -> tuple[float, Report]:
        trips = [(draw < rate).int().to(workload.device) for draw in draws]
        pairs = list(zip(overrides, trips, strict=True))
        return workload.time(compiled, workload.steps, lambda step: [flags.copy_(each[step]) for flags, each in pairs])

    rate, counts = 0.0, run(0)[1]
    unseeded_share = counts.slow_share
    for _ in range(_CALIBRATION_ROUNDS if unseeded_share < slow_share else 0):
        if slow_share <= counts.slow_share <= slow_share + 0.002:
            break
        gain = (counts.slow_share - unseeded_share) / rate if rate else 1 - unseeded_share
        rate = (slow_share + 0.001 - unseeded_share) / max(gain, 0.1)
        counts = run(rate)[1]
    return {
        "milliseconds": statistics.median(run(rate)[0] for _ in range(3)),
        "slow_share": counts.slow_share,
        "slow_share_without_seeded_trips": unseeded_share,
        "kv_read_share": counts.kv_read_share,
        "state_bytes": sum(state.buffers.size_in_bytes() for state in states),
    }


def time_tuned_dense(workload: Workload, config: Config) -> dict[str, float]:
    """The same compiled graph with every head slow and no Selector, on our kernel and then on unmasked SDPA."""
    _progress("tuned dense")
    compiled, states = workload.compile(Config(max_interval=1, compiler=config.compiler))
    steps = min(workload.steps, _DENSE_STEPS)
    times = {"dense, SFI's kernel": workload.time(compiled, steps)[0]}
    preference = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]

    def unmasked_sdpa(attention: Attention, output: Tensor, *unused: Any) -> None:
        # A fixed length, as a CUDA graph needs. It leaves out the few newest positions, in the baseline's favour.
        keys, values = (cache[:, :, : workload.context] for cache in (attention.keys, attention.values))
        with sdpa_kernel(preference, set_priority=True):
            output.copy_(
                F.scaled_dot_product_attention(attention.query, keys, values, scale=attention.scale, enable_gqa=True)
            )

    for state in states:
        state.restart_with(state.config, replace(state.kernels, slow_attention=unmasked_sdpa))
    return times | {"dense, unmasked SDPA": workload.time(compiled, steps)[0]}


def time_transformers(workload: Workload) -> float:
    """As `generate` runs a static cache: with Inductor and CUDA graphs on a GPU, and uncompiled elsewhere."""
    _progress("transformers")
    on_gpu = workload.device.type == "cuda"
    model = torch.compile(workload.model, mode="reduce-overhead") if on_gpu else workload.model
    return workload.time(model, min(workload.steps, _DENSE_STEPS))[0]


def _progress(name: str) -> None:
    print(f"Compiling and timing {name}...", file=sys.stderr, flush=True)


def table(result: dict[str, Any], source: ModelSource) -> str:
    times = {row["name"]: row["milliseconds"] for row in result["rows"]}
    rows = [["", "ms", "over tuned dense", "over transformers"]]
    for name, time in times.items():
        speed_ups = (f"{times[baseline] / time:.2f}×" for baseline in (result["baseline"], _TRANSFORMERS))
        rows.append([name, f"{time:.2f}", *speed_ups])
    weights = "random weights and cache" if source.is_random else "real weights"
    shares = "Slow share {slow_share:.1%}, KV read share {kv_read_share:.1%}."
    if result["slow_share"] > result["slow_share_without_seeded_trips"]:
        shares += (
            " The schedule and the guard give {slow_share_without_seeded_trips:.1%}; the rest is seeded guard"
            " trips,\neach of which pays for both passes and the Selector."
        )
    state_share = result["state_bytes"] / result["cache_bytes"]
    return "\n".join(
        [
            f"Whole step: {source.name} ({weights}), " + "{layers} layers, batch {batch} × {context}".format(**result),
            format_table(rows),
            f"Tuned dense is the faster dense row ({result['baseline']}).",
            shares.format(**result),
            f"State and scratch: {result['state_bytes'] / 1e6:.0f} MB, {state_share:.2%} of the KV cache.",
        ]
    )
