"""Runs the phases of a round from CUDA graphs that outlive a call, and times them without waiting."""

import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from sfi_compile.backend.capture import CapturedWork, warn_of_no_graphs
from sfi_compile.checks import first_line
from sfi_compile.decode.engine.forward import Forward

Graphs = dict[Hashable, tuple[Any, CapturedWork]]  # phase → the `Forward.last_run` that it holds, and its graph
Timings = list[tuple[Any, float | None]]  # seconds a run, or None for a phase that was not yet warm


class Replays:
    """One call's runs of its phases. `graphs` may hold those of earlier calls, and gets this one's."""

    def __init__(self, graphs: Graphs, forward: Forward) -> None:
        self._graphs, self.forward, self._device = graphs, forward, forward.device
        self._on_gpu, self.has_failed = forward.device.type == "cuda", False
        self._runs: Counter[Hashable] = Counter()
        self._spans: list[tuple[Hashable, int, Any, Any]] = []

    def run(self, phase: Hashable, work: Callable[[], Any]) -> Any:
        """Runs `work`, which must change nothing before its forward pass, or replays it into the same outputs.

        An earlier call's graph serves if the model is unchanged. Without one, a first run is plain: it may compile.
        """
        self._runs[phase] += 1
        if self._runs[phase] == 1:
            if phase in self._graphs and (held := self._graphs[phase][0]) and held != self.forward.foresee(work):
                del self._graphs[phase]
            if phase not in self._graphs:
                return work()
        if phase not in self._graphs and self._on_gpu and self.forward.can_replay and not self.has_failed:
            self._capture(phase, work)
        if phase not in self._graphs:
            return work()
        (graph := self._graphs[phase][1]).replay()
        return graph.outputs

    def _capture(self, phase: Hashable, work: Callable[[], Any]) -> None:
        self.forward.last_run = ()
        try:
            graph = CapturedWork(work, self._device)
            self._graphs[phase] = self.forward.last_run, graph
        except RuntimeError as error:
            self.has_failed = True
            warn_of_no_graphs(first_line(error))

    @contextmanager
    def timing(self, phase: Hashable) -> Iterator[None]:
        before, start = self._runs[phase], self._now()
        yield
        self._spans.append((phase, self._runs[phase] - before, start if before > self._on_gpu else None, self._now()))

    def fetch(self, *tensors: Tensor | None) -> Callable[[], tuple[list[Any], Timings]]:
        """Starts to copy them to the host. The function waits for them, and also gives the timings until then."""
        spans, self._spans = self._spans, []
        copies = [None if each is None else each.to("cpu", non_blocking=self._on_gpu) for each in tensors]
        arrived = self._now()

        def wait() -> tuple[list[Any], Timings]:
            if self._on_gpu:
                arrived.synchronize()
            timings = [(phase, start and self._between(start, end) / runs) for phase, runs, start, end in spans]
            return [None if each is None else each.tolist() for each in copies], timings

        return wait

    def finish(self) -> None:
        """Waits, since work may still be queued on memory that is about to be freed."""
        if self._on_gpu:
            self._now().synchronize()

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))

    def _between(self, start: Any, end: Any) -> float:
        return start.elapsed_time(end) / 1000 if self._on_gpu else end - start
