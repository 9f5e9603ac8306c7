"""From a rewritten graph to what runs it."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from sfi_compile.kernels import projects_faster_on
from sfi_compile.passes import RewriteResult
from sfi_compile.passes.projections import fuse_projections
from sfi_compile.passes.view_writes import written_in_place
from sfi_compile.runtime import ops
from sfi_compile.torch_private.graphs import example_value
from sfi_compile.torch_private.inductor import compile_with_inductor, inductor_mode_options

_VERIFIED_ROWS = 8  # a pass of 8 tokens each is the most that the projection kernel is tuned for
_has_compiled = threading.Event()


@contextlib.contextmanager
def collecting_after_compile() -> Iterator[None]:
    """Dynamo leaves its inputs in reference cycles, where a cache would stay while the next call allocates its own."""
    try:
        yield
    finally:
        if _has_compiled.is_set():
            _has_compiled.clear()
            gc.collect()


def lower(
    result: RewriteResult, example_inputs: Sequence[Any], mode: str | None, is_replayed: bool
) -> Callable[..., Any]:
    """`is_replayed` says that it will run from a CUDA graph, where our kernels' launches cost the host nothing."""
    graph_module, compiler, gpu = result.graph_module, result._plan.config.compiler, gpu_of(example_inputs)
    if result.rewritten and _uses_inductor(compiler, gpu):
        graph_module = written_in_place(graph_module, result._plan.cache_inputs)
        if is_replayed and gpu is not None and projects_faster_on(gpu):
            fuse_projections(graph_module)
    return _compile(graph_module, example_inputs, compiler, mode)


def lower_verification(
    graph_module: fx.GraphModule, example_inputs: Sequence[Any], compiler: str, rows: Any
) -> Callable[..., Any]:
    """One graph serves all widths, so it is the batch's `rows` that decide on the projection kernel."""
    gpu = gpu_of(example_inputs)
    if gpu is not None and _uses_inductor(compiler, gpu) and projects_faster_on(gpu) and rows <= _VERIFIED_ROWS:
        fuse_projections(graph_module, any_rows=True)
    return _compile(graph_module, example_inputs, compiler, None)


def _uses_inductor(compiler: str, gpu: torch.device | None) -> bool:
    return compiler == "inductor" or (compiler == "auto" and gpu is not None)


def _compile(
    graph_module: fx.GraphModule, example_inputs: Sequence[Any], compiler: str, mode: str | None
) -> Callable[..., Any]:
    """`graph_module` may take handles after the `example_inputs`."""
    _has_compiled.set()
    if not _uses_inductor(compiler, gpu := gpu_of(example_inputs)):
        return graph_module
    options = {**inductor_mode_options(mode), "triton.cudagraphs": False}
    if gpu is None and torch.__version__ < "2.12":
        # Its C++ for the bounds check on a Llama's embedding does not compile.
        options["assert_indirect_indexing"] = False
    handles = graph_module.graph.find_nodes(op="placeholder")[len(example_inputs) :]
    inputs = [*example_inputs, *map(example_value, handles)]
    return compile_with_inductor(graph_module, inputs, options, ops.VERSION)


def gpu_of(inputs: Sequence[Any]) -> torch.device | None:
    return next((value.device for value in inputs if isinstance(value, torch.Tensor) and value.is_cuda), None)
