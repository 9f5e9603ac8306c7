"""What an operator sees of SFI in vLLM's log."""

import threading
import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from sfi_compile.config import Config
from sfi_compile.integrations.vllm import log
from sfi_compile.runtime.counters import Counts, Skipped, by_reason
from sfi_compile.runtime.state import budget_of

_SHOWN = {
    "dense": (),
    "sampled": ("sink", "recent", "selected", "tolerance", "max_interval"),
    "slow-fast": ("sink", "recent", "selected", "max_interval", "trigger", "selector", "layout"),
}


def announce(config: Config, layers: int, skipped: Skipped) -> None:
    options = ", ".join(f"{name}={getattr(config, name)}" for name in ("method", "preset", *_SHOWN[config.method]))
    if layers:
        whole = (
            "all contexts"
            if config.method == "dense"
            else f"contexts of up to {budget_of(config).most_read_whole} tokens"
        )
        text = "SFI is on in %d of %d attention layers, with %s. It reads %s whole."
        log.info(text, layers, layers + len(skipped), options, whole)
    for dense, reason in by_reason(skipped):
        log.info("SFI leaves %s dense: %s.", dense, reason)


def announce_drafts(is_exact: bool, width: int, widest: int, most_read_whole: int) -> None:
    if is_exact:
        log.info("SFI is in exact mode: it drafts up to %d tokens a request, and dense attention verifies.", width - 1)
    elif width <= widest:
        text = "SFI verifies drafts of up to %d tokens with sampled attention, in contexts of over %d tokens."
        log.info(text, width - 1, most_read_whole)
    else:
        text = "SFI will seldom run: drafts of over %d tokens are verified densely with this model and preset."
        log.warning(text, widest - 1)


def announce_codes(key_bits: int, layers: int, slots: int, edges: Iterable[Tensor]) -> None:
    text = "SFI keeps %d layers' cache as k%dv6. The exact sink and newest positions of %d requests take %d MiB."
    log.info(text, layers, key_bits, slots, sum(each.nbytes for each in edges) >> 20)


class Monitor:
    """Logs the shares of the steps since its last line. Its thread reads only the host's memory, so nothing waits."""

    def __init__(self, counters: list[Tensor], interval: float, tell: Callable[[Tensor], bool]) -> None:
        """`tell` logs the counters' stacked growth, if that is worth a line, and says whether it did."""
        self._counters = counters
        self._copies = [each if each.is_cpu else each.cpu().pin_memory() for each in counters]
        stop = threading.Event()
        arguments = self._copies, interval, stop, tell
        threading.Thread(target=_watch, args=arguments, name="sfi-monitor", daemon=True).start()
        weakref.finalize(self, stop.set)

    @property
    def latest(self) -> Tensor:
        return torch.stack(self._copies)

    def refresh(self) -> None:
        for copy, counters in zip(self._copies, self._counters, strict=True):
            copy.copy_(counters, non_blocking=True)


def _watch(counters: list[Tensor], interval: float, stop: threading.Event, tell: Callable[[Tensor], bool]) -> None:
    before = torch.stack(counters)
    while not stop.wait(interval):
        if tell((now := torch.stack(counters)) - before):
            before = now


def tell_of_steps(states: int, growth: Tensor) -> bool:
    counts = Counts(*growth.sum(0).tolist())
    steps = counts.steps // states
    if has_news := bool(steps and counts.head_steps and counts.dense_positions):
        slow, read = counts.slow_head_steps / counts.head_steps, counts.positions_read + counts.sketch_read
        text = "SFI: %d decode steps, slow share: %.1f%%, bytes read share: %.1f%%"
        log.info(text, steps, 100 * slow, 100 * read / counts.dense_positions)
    return has_news


def tell_of_prefill(heads: int, growth: Tensor) -> bool:
    """The counter holds tokens, one head's dense products, and those that all `heads` have spared."""
    tokens, products, spared = growth[0].tolist()
    if has_news := bool(tokens and products):
        text = "SFI: %d prompt tokens at a mean context of %d, prefill read share: %.1f%%"
        log.info(text, tokens, products // tokens, 100 * (1 - spared / (products * heads)))
    return has_news
