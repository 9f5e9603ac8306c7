"""Clocks."""

import gc
import logging
import statistics
import time
from collections.abc import Callable

import torch

log = logging.getLogger("sfi_compile.bench")
_REPEATS = 9
_READ_TRIES = 5
_CALLS_PER_GRAPH = 4
_SETTLING_GRAPHS = 12
_SETTLING_CALLS = 100


def progress(name: str) -> None:
    log.info("Timing %s...", name)


def free_memory() -> None:
    """Frees the last size's cache and its blocks, which could leave too little for the next if they were split up."""
    gc.collect()
    torch.cuda.empty_cache()


def idle_time(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def wall_seconds(work: Callable[[], object], device: torch.device) -> float:
    """The time from an idle device to an idle device, so the host's share counts."""
    start = idle_time(device)
    work()
    return idle_time(device) - start


def kernel_seconds(work: Callable[[], object], device: torch.device) -> float:
    """The median over repeats. On a GPU they are CUDA graph replays, which leaves out Python and launch costs."""
    work()
    if device.type != "cuda":
        return statistics.median(wall_seconds(work, device) for _ in range(_REPEATS))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(_CALLS_PER_GRAPH):
            work()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPEATS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize(device)
    milliseconds = statistics.median(start.elapsed_time(end) for start, end in zip(events, events[1:], strict=False))
    return milliseconds / 1000 / _CALLS_PER_GRAPH


def read_rate(device: torch.device) -> float:
    """Bytes a second, at best, in a sum over a buffer that no cache holds."""
    buffer = torch.rand(2**29 if device.type == "cuda" else 2**26, device=device)
    return buffer.nbytes / min(kernel_seconds(buffer.sum, device) for _ in range(_READ_TRIES))


def settle_graph_launches(device: torch.device) -> None:
    """Uses up a process's first CUDA graphs, which launch kernels sooner and would favour what is timed first."""
    if device.type != "cuda":
        return
    scrap = torch.zeros(1, device=device)
    for _ in range(_SETTLING_GRAPHS):
        kernel_seconds(lambda: [scrap.add_(1) for _ in range(_SETTLING_CALLS)], device)
