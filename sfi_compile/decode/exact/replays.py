"""Runs the parts of a round from CUDA graphs, and times them without waiting."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from sfi_compile.decode.exact.costs import Part
from sfi_compile.decode.sampling import Sampler


class Replays:
    def __init__(self, device: torch.device, sampler: Sampler) -> None:
        self._device, self._sampler = device, sampler
        self._on_gpu = self._captures = device.type == "cuda"
        self._runs: Counter[Part] = Counter()
        self._graphs: dict[Part, Any] = {}
        self._spans: list[tuple[Part, int, Any, Any]] = []

    def run(self, part: Part, work: Callable[[], Any]) -> Any:
        """A part's first run is plain, since it may compile and allocate. A replay's outputs are reused."""
        self._runs[part] += 1
        if self._captures and self._runs[part] == 2:
            self._graphs[part] = self._sampler.capture(work, self._device)
            self._captures = self._graphs[part] is not None
        if (graph := self._graphs.get(part)) is None:
            return work()
        graph.replay()
        return graph.outputs

    @contextmanager
    def timing(self, part: Part) -> Iterator[None]:
        before, start = self._runs[part], self._now()
        yield
        is_warm = before > self._on_gpu
        self._spans.append((part, self._runs[part] - before, start if is_warm else None, self._now()))

    def take_timings(self) -> Iterator[tuple[Part, float | None]]:
        """Seconds a run, or None if it was not yet warm. Call once the device has finished them."""
        spans, self._spans = self._spans, []
        for part, runs, start, end in spans:
            if start is None:
                yield part, None
            else:
                yield part, (start.elapsed_time(end) / 1000 if self._on_gpu else end - start) / runs

    def close(self) -> None:
        # Work may still be queued, on memory that is about to be freed.
        if self._on_gpu:
            self._now().synchronize()
        self._graphs.clear()

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))
