"""The `torch.compile` backend."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from sfi_compile import torch_private
from sfi_compile.backend.cuda_graphs import ReplayedGraph, can_replay, written_inputs
from sfi_compile.backend.generate import make_generate
from sfi_compile.backend.tokenizers import find_tokenizer, load_tokenizer
from sfi_compile.checks import check_choice
from sfi_compile.config import Config, as_config
from sfi_compile.passes import rewrite_attention
from sfi_compile.runtime import ops
from sfi_compile.runtime.bound_graph import BoundGraph


def sfi(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Config | Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    try:
        config = _checked_config(mode, options)
        result = rewrite_attention(gm, config)
    except ValueError as error:
        return _raising(error)
    graph_module, plan = result.graph_module, result._plan
    on_gpu = any(isinstance(value, torch.Tensor) and value.is_cuda for value in example_inputs)
    # Asked first, because compiling runs the graph on its example values again.
    replays = on_gpu and mode != "max-autotune-no-cudagraphs" and can_replay(gm.graph, plan)
    written = written_inputs(gm.graph)

    compiled: Callable[..., Any] = graph_module
    if config.compiler == "inductor" or (config.compiler == "auto" and on_gpu):
        handles = graph_module.graph.find_nodes(op="placeholder")[len(example_inputs) :]
        inputs = [*example_inputs, *map(torch_private.example_value, handles)]
        compiled = torch_private.compile_with_inductor(
            graph_module, inputs, _inductor_options(mode, on_gpu), ops.VERSION
        )
    if replays:
        return ReplayedGraph(plan, compiled, find_tokenizer, written)
    return BoundGraph(plan, compiled, find_tokenizer)


def register() -> None:
    torch_private.register_backend("sfi", sfi)
    torch_private.hook_torch_compile(sfi, _checked_config, make_generate)


def _checked_config(mode: str | None = None, options: Config | Mapping[str, Any] | None = None) -> Config:
    if mode is not None:
        check_choice("mode", mode, torch_private.inductor_modes())
    config = as_config(options)
    if config.tokenizer is None or hasattr(config.tokenizer, "convert_ids_to_tokens"):
        return config
    return replace(config, tokenizer=load_tokenizer(str(config.tokenizer)))


def _inductor_options(mode: str | None, on_gpu: bool) -> dict[str, Any]:
    options = {**torch_private.inductor_mode_options(mode), "triton.cudagraphs": False}
    if not on_gpu and torch.__version__ < "2.12":
        # Its C++ for the bounds check on a Llama's embedding does not compile.
        options["assert_indirect_indexing"] = False
    return options


def _raising(error: Exception) -> Callable[..., Any]:
    """Raised while compiling, the error would be buried in Dynamo's own, or suppressed."""

    def fail(*inputs: Any) -> Any:
        raise error.with_traceback(None)

    return fail
