"""Runs the parts of a round from CUDA graphs, and times them without waiting."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from sfi_compile.decode.exact.costs import Part
from sfi_compile.decode.forward import Forward
from sfi_compile.decode.sampling import Sampler


class Replays:
    def __init__(self, device: torch.device, sampler: Sampler, forward: Forward) -> None:
        self._device, self._sampler, self._forward = device, sampler, forward
        self._on_gpu = self._captures = device.type == "cuda"
        self._runs: Counter[Part] = Counter()
        self._graphs: dict[Part, Any] = {}
        self._spans: list[tuple[Part, int, Any, Any]] = []

    def run(self, part: Part, work: Callable[[], Any]) -> Any:
        """A part's first run is plain, since it may compile and allocate. A replay's outputs are reused."""
        self._runs[part] += 1
        if self._captures and self._runs[part] == 2 and self._forward.can_replay:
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

    def fetch(self, results: Tensor) -> Callable[[], tuple[Any, list[tuple[Part, float | None]]]]:
        """Starts to copy `results` to the host. The function waits for them, and also gives the timings until then.

        These are in seconds a run, or None for a part that was not yet warm.
        """
        spans, self._spans = self._spans, []
        copy, arrived = results.to("cpu", non_blocking=self._on_gpu), self._now()

        def wait() -> tuple[Any, list[tuple[Part, float | None]]]:
            if self._on_gpu:
                arrived.synchronize()
            return copy.tolist(), [
                (part, start and self._between(start, end) / runs) for part, runs, start, end in spans
            ]

        return wait

    def close(self) -> None:
        # Work may still be queued, on memory that is about to be freed.
        if self._on_gpu:
            self._now().synchronize()
        self._graphs.clear()

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))

    def _between(self, start: Any, end: Any) -> float:
        return start.elapsed_time(end) / 1000 if self._on_gpu else end - start
