"""Captures work into a CUDA graph, on a stream and in memory that an earlier graph has finished with."""

import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from sfi_compile.checks import SFIWarning
from sfi_compile.garbage import without_collecting


@dataclass
class _Lane:
    """What no two live graphs may share: cuBLAS keeps one workspace a stream, which a graph bakes in."""

    stream: torch.cuda.Stream
    # Never replayed again, but it keeps its memory pool open for the next. A closed pool stays reserved and unusable.
    last_graph: torch.cuda.CUDAGraph | None = None
    replayed_on: torch.cuda.Stream | None = None


_idle_lanes: defaultdict[torch.device, list[_Lane]] = defaultdict(list)


class CapturedWork:
    """A CUDA graph of `work`. Making it raises `RuntimeError` if the work cannot be captured."""

    def __init__(self, work: Callable[[], Any], device: torch.device) -> None:
        try:
            self._lane = lane = _idle_lanes[device].pop()
        except IndexError:
            self._lane = lane = _Lane(torch.cuda.Stream(device, priority=-1))
        weakref.finalize(self, _idle_lanes[device].append, lane)
        if lane.replayed_on is not None:
            torch.cuda.current_stream(device).wait_stream(lane.replayed_on)
        previous, lane.last_graph = lane.last_graph, None
        self._graph = torch.cuda.CUDAGraph()
        try:
            self.outputs = _capture(self._graph, work, lane.stream, previous.pool() if previous else None)
        except RuntimeError:
            # A capture that CUDA aborts leaves torch's random generator refusing to run until another one completes.
            _capture(torch.cuda.CUDAGraph(), lambda: torch.zeros(1, device=device), lane.stream, None)
            raise
        lane.last_graph = self._graph

    def replay(self) -> None:
        self._lane.replayed_on = torch.cuda.current_stream(self._lane.stream.device)
        self._graph.replay()


def warn_of_no_graphs(reason: str) -> None:
    warnings.warn(f"SFI runs this model without CUDA graphs: {reason}", SFIWarning, stacklevel=1)


def _capture(graph: torch.cuda.CUDAGraph, work: Callable[[], Any], stream: torch.cuda.Stream, pool: Any) -> Any:
    """Captures `work`. Unlike `torch.cuda.graph`, it neither waits for the GPU nor empties the allocator's cache."""
    # Beginning a capture writes each generator's seed from `stream`, to memory that queued work may still be using.
    current = torch.cuda.current_stream(stream.device)
    stream.wait_stream(current)
    try:
        # Collecting a cache frees its CUDA graph, which is not allowed during a capture.
        with without_collecting(), torch.cuda.stream(stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                return work()
            finally:
                graph.capture_end()
    finally:
        current.wait_stream(stream)
