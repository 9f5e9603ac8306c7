"""Has vLLM capture each decode graph a second time, with its own attention, for the steps that sample no row."""

import functools
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, CudaGraphManager, ModelCudaGraphManager

from sfi_compile.integrations.vllm.private import runner


@dataclass(frozen=True)
class _Plain(BatchExecutionDescriptor):
    """Names the second graph."""


_running = threading.local()


def is_capturing_plain() -> bool:
    return getattr(_running, "is_plain", False)


@functools.cache
def add_plain_graphs(widths_of: Callable[[Any], Collection[int]]) -> None:
    """`widths_of` says, for vLLM's config, the tokens a row of the graphs that need a second."""
    initialize, capture = ModelCudaGraphManager.__init__, CudaGraphManager.capture
    replay = CudaGraphManager.run_fullgraph

    @functools.wraps(initialize)
    def __init__(manager: Any, *args: Any, **keywords: Any) -> None:
        initialize(manager, *args, **keywords)
        widths = widths_of(manager.vllm_config)
        for planned in manager._capture_descs.values():
            planned += [_Plain(**vars(each)) for each in planned if each.uniform_token_count in widths]
            planned.sort(key=lambda each: each.num_tokens, reverse=True)

    @functools.wraps(capture)
    def capture_both(manager: Any, prepare: Callable[[Any], Any], *args: Any, **keywords: Any) -> None:
        def prepare_either(graph: Any) -> Any:
            _running.is_plain = isinstance(graph, _Plain)
            try:
                return prepare(graph)
            finally:
                _running.is_plain = False

        capture(manager, prepare_either, *args, **keywords)

    @functools.wraps(replay)
    def run_fullgraph(manager: Any, graph: Any) -> Any:
        if (step := runner.scheduled()) and step.is_plain and (plain := _Plain(**vars(graph))) in manager.graphs:
            graph = plain
        return replay(manager, graph)

    ModelCudaGraphManager.__init__ = __init__
    CudaGraphManager.capture, CudaGraphManager.run_fullgraph = capture_both, run_fullgraph
