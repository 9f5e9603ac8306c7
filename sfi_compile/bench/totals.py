"""What comes before the first fast token: compiling and prefill, and a whole generation with them."""

import functools
import gc
from dataclasses import replace
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from sfi_compile.bench import loops
from sfi_compile.bench.pacing import Pacer, Timing, at_slow_share
from sfi_compile.bench.sizes import Size
from sfi_compile.bench.sweep import Sweep, positions_for
from sfi_compile.bench.timing import progress, wall_seconds
from sfi_compile.bench.workload import WARM_UP_STEPS, text_rows
from sfi_compile.instruments import OwnLoop


def measure_generation(sweep: Sweep, size: Size, new_tokens: int) -> dict[str, Any]:
    """The parts of `sfi_compile.generate`, on a real prefill. Compiling shows only if this is the loop's first use."""
    progress(f"{size} with {new_tokens} new tokens")
    loop, device = OwnLoop(sweep.model, size.batch), sweep.model.device
    ids, trigger_option = sweep.source.tokenize(sweep.text)
    room = positions_for(max(new_tokens, sweep.steps))
    tokens = text_rows(ids, size.batch, size.context + room)
    prefill_seconds = wall_seconds(lambda: loop.prefill(tokens[:, : size.context], room), device)
    config, text = replace(sweep.config, **trigger_option), tokens[:, size.context :].to(device)
    timings = []

    def run(steps: int, rate: float = 0) -> Timing:
        pacer = Pacer(steps, device, rate)
        timings.append(loops.time_own_loop(loop, text, config, pacer))
        return timings[-1]

    first, second = (wall_seconds(lambda: run(1), device) for _ in range(2))
    rate = at_slow_share(functools.partial(run, sweep.steps), sweep.slow_share, run(sweep.steps)).trip_rate
    # The pacer's own steps and the token from the prefill are among the new tokens.
    decode_seconds = wall_seconds(lambda: run(max(new_tokens - WARM_UP_STEPS - 2, 1), rate), device)
    return {
        "batch": size.batch,
        "context": size.context,
        "new_tokens": new_tokens,
        "slow_share": timings[-1].slow_share,
        "compile_seconds": max(first - second, 0),
        "prefill_seconds": prefill_seconds,
        "decode_seconds": decode_seconds,
    }


def measure_prefill(sweep: Sweep, context: int) -> dict[str, Any]:
    """One row in chunks into the loop's cache, against one unmasked pass that keeps no cache."""
    progress(f"a prefill of {context} tokens")
    device = sweep.model.device
    tokens = text_rows(sweep.source.tokenize(sweep.text)[0], 1, context)
    on_gpu = device.type == "cuda"
    gc.collect()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    seconds = wall_seconds(lambda: OwnLoop(sweep.model, 1).prefill(tokens, 1), device)
    peak_bytes = torch.cuda.max_memory_allocated(device) if on_gpu else None

    def unmasked(backend: SDPBackend) -> float | None:
        with sdpa_kernel(backend):
            try:
                return wall_seconds(lambda: sweep.model(tokens.to(device), use_cache=False, logits_to_keep=1), device)
            except RuntimeError:  # out of memory, or the backend does not take this device, dtype or shape
                return None

    return {
        "context": context,
        "seconds": seconds,
        "peak_bytes": peak_bytes,
        "flash_seconds": unmasked(SDPBackend.FLASH_ATTENTION),
        "cudnn_seconds": unmasked(SDPBackend.CUDNN_ATTENTION) if on_gpu else None,
    }
