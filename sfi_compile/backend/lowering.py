"""Turns a rewritten graph into what runs it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from sfi_compile.backend.piecewise import compile_piecewise
from sfi_compile.garbage import has_compiled
from sfi_compile.kernels import is_hopper
from sfi_compile.passes import RewriteResult
from sfi_compile.passes.projections import fuse_projections
from sfi_compile.passes.view_writes import written_in_place
from sfi_compile.runtime import ops
from sfi_compile.torch_private.graphs import copy_graph_module, example_value
from sfi_compile.torch_private.inductor import compile_with_inductor, inductor_modes

_VERIFIED_ROWS = 8  # a pass of 8 tokens each is the most that the projection kernel is tuned for


def lower(
    result: RewriteResult, example_inputs: Sequence[Any], mode: str | None, is_replayed: bool
) -> Callable[..., Any]:
    """Compiles a rewritten graph. If it `is_replayed` from a CUDA graph, our kernels' launches cost no host time."""
    graph_module, compiler, gpu = result.graph_module, result._plan.config.compiler, gpu_of(example_inputs)
    if result._plan.groups and uses_inductor(compiler, gpu):
        graph_module = written_in_place(graph_module, result._plan.cache_inputs)
        if is_replayed and gpu is not None and is_hopper(gpu):
            fuse_projections(graph_module)
    return _compile(graph_module, example_inputs, compiler, mode, is_replayed)


def lower_own_step(graph_module: fx.GraphModule, example_inputs: Sequence[Any], compiler: str) -> Callable[..., Any]:
    """Compiles a graph of the decode loop, which holds our ops already."""
    gpu, options = gpu_of(example_inputs), {}
    if fuses_own_step(compiler, gpu):
        graph_module, _ = copy_graph_module(graph_module)
        first_layer = graph_module.graph.find_nodes(op="call_function", target=ops.attend)[0]
        rows, _, tokens, _ = example_value(first_layer.args[1]).shape
        # One graph serves verifying passes of all widths, so there it is the rows that decide.
        if tokens == 1 or rows <= _VERIFIED_ROWS:
            fuse_projections(graph_module, any_rows=bool(tokens > 1))
        options["combo_kernels"] = bool(tokens == 1)  # so that Q and K are rotated in one launch
    return _compile(graph_module, example_inputs, compiler, None, True, **options)


def lower_region(graph_module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """Compiles a part of a long prefill. It rounds wherever the uncompiled operations do."""
    return _compile(graph_module, example_inputs, "inductor", None, False, emulate_precision_casts=True)


def fuses_own_step(compiler: str, gpu: torch.device | None) -> bool:
    return gpu is not None and uses_inductor(compiler, gpu) and is_hopper(gpu)


def uses_inductor(compiler: str, gpu: torch.device | None) -> bool:
    return compiler == "inductor" or (compiler == "auto" and gpu is not None)


def _compile(
    graph_module: fx.GraphModule,
    example_inputs: Sequence[Any],
    compiler: str,
    mode: str | None,
    is_piecewise: bool,
    **options: bool,
) -> Callable[..., Any]:
    """The graph as Inductor compiles it, or as it is. It may take handles after the `example_inputs`."""
    has_compiled.set()
    if not uses_inductor(compiler, gpu := gpu_of(example_inputs)):
        return graph_module
    options |= {**inductor_modes()[mode or "default"], "triton.cudagraphs": False}
    if gpu is None and torch.__version__ < "2.12":
        # Its C++ for the bounds check on a Llama's embedding does not compile.
        options["assert_indirect_indexing"] = False
    inductor = partial(compile_with_inductor, options=options, ops_version=ops.VERSION)
    if is_piecewise and (compiled := compile_piecewise(graph_module, inductor)) is not None:
        return compiled
    handles = graph_module.graph.find_nodes(op="placeholder")[len(example_inputs) :]
    return inductor(graph_module, [*example_inputs, *map(example_value, handles)])


def gpu_of(inputs: Sequence[Any]) -> torch.device | None:
    return next((value.device for value in inputs if isinstance(value, torch.Tensor) and value.is_cuda), None)
