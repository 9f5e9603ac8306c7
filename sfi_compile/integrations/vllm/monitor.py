"""What an operator sees of SFI in vLLM's log."""

import threading
import weakref

import torch
from torch import Tensor

from sfi_compile.config import Config
from sfi_compile.integrations.vllm import log
from sfi_compile.kernels.step import Policy
from sfi_compile.models.boundaries import wants_trigger
from sfi_compile.runtime.counters import Counts, Skipped, by_reason


def announce(config: Config, layers: int, skipped: Skipped, drafts: bool) -> None:
    names = ["preset", "sink", "recent", "selected", "scan", "selection", "reuse"]
    names += ["sketch_bits"] * (config.scan == "sketch") + ["trigger"] * wants_trigger(config)
    names += ["tolerance"] * Policy.of(config).draws_in_scan
    names += ["max_interval", "guard", "selector", "layout"] * config.reuse
    options = ", ".join(f"{name}={getattr(config, name)}" for name in names)
    if layers:
        text = "SFI is on in %d of %d attention layers, with %s. It reads contexts of up to %d tokens whole."
        log.info(text, layers, layers + len(skipped), options, Policy.of(config).most_read_whole)
    if layers and drafts:
        log.warning("SFI will seldom run with speculative decoding, since steps that verify drafts are dense.")
    for dense, reason in by_reason(skipped):
        log.info("SFI leaves %s dense: %s.", dense, reason)


class Monitor:
    """Logs the shares of the steps since its last line. Its thread reads only the host's memory, so nothing waits."""

    def __init__(self, counters: list[Tensor], interval: float) -> None:
        self._counters = counters
        self._copies = [each if each.is_cpu else each.cpu().pin_memory() for each in counters]
        stop = threading.Event()
        threading.Thread(target=_watch, args=(self._copies, interval, stop), name="sfi-monitor", daemon=True).start()
        weakref.finalize(self, stop.set)

    def refresh(self) -> None:
        for copy, counters in zip(self._copies, self._counters, strict=True):
            copy.copy_(counters, non_blocking=True)


def _watch(counters: list[Tensor], interval: float, stop: threading.Event) -> None:
    before = torch.stack(counters)
    while not stop.wait(interval):
        now = torch.stack(counters)
        steps, counts = int((now - before)[:, 0].max()), Counts(*(now - before).sum(0).tolist())
        if steps and counts.head_steps and counts.dense_positions:
            slow, read = counts.slow_head_steps / counts.head_steps, counts.positions_read + counts.sketch_read
            text = "SFI: %d decode steps, slow share: %.1f%%, bytes read share: %.1f%%"
            log.info(text, steps, 100 * slow, 100 * read / counts.dense_positions)
            before = now
