"""The `torch.compile` backend."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from sfi_compile.adapter.bound_graph import BoundGraph
from sfi_compile.adapter.caller import Caller
from sfi_compile.adapter.plan import Plan
from sfi_compile.backend.cuda_graphs import ReplayedGraph, can_replay, written_inputs
from sfi_compile.backend.fallback_reasons import fallback_reasons_for, with_sliding_layers
from sfi_compile.backend.lowering import gpu_of, lower
from sfi_compile.checks import check_choice
from sfi_compile.config import Config, as_config
from sfi_compile.models.hf_generate.dense_loops import CONTINUOUS, dense_loop, tell_of_dense_loop
from sfi_compile.models.hf_generate.one_liner import generating_part, make_methods
from sfi_compile.models.hf_generate.own_cache import refuse_own_cache
from sfi_compile.models.tokenizers import find_tokenizer, load_tokenizer
from sfi_compile.passes.rewrite import rewrite_unless
from sfi_compile.torch_private.hooks import check_frame_compiler, hook_torch_compile, register_backend
from sfi_compile.torch_private.inductor import inductor_modes
from sfi_compile.torch_private.modules import module_calls
from sfi_compile.torch_private.names import MissingName
from sfi_compile.torch_private.tracing import later_owners_of


def sfi(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Config | Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    try:
        check_frame_compiler()
        config = checked_config(mode, options)
        result = rewrite_unless(fallback_reasons_for(gm), gm, config)
    except (ValueError, MissingName) as error:
        return _raising(error)
    plan, on_gpu = with_sliding_layers(result._plan, gm), gpu_of(example_inputs) is not None
    # Asked first, because compiling runs the graph on its example values again.
    replays = on_gpu and mode != "max-autotune-no-cudagraphs" and can_replay(gm.graph, plan)
    written = written_inputs(gm.graph) | plan.cache_inputs
    compiled = lower(result, example_inputs, mode, replays)
    if replays:
        return ReplayedGraph(plan, compiled, _tokenizer_finder(gm, plan), written)
    bound = BoundGraph(plan, compiled, _tokenizer_finder(gm, plan))
    if plan.groups:
        return bound

    def run_dense(*inputs: Any) -> Any:
        if (reason := dense_loop()) is None:
            return bound(*inputs)
        tell_of_dense_loop(reason, config.strict, bound.notices(inputs, Caller()))
        return compiled(*inputs)

    return run_dense


def _tokenizer_finder(gm: fx.GraphModule, plan: Plan) -> Callable[[Any], Any]:
    """A search for the tokenizer. A graph gets no model, so it tries the embedding's owners and the calling modules."""
    inputs = gm.graph.find_nodes(op="placeholder")
    owners = list if plan.embedding_input is None else later_owners_of(inputs[plan.embedding_input])
    return lambda weight: find_tokenizer(weight, [*owners(), *(module for module, *_ in module_calls())])


def register() -> None:
    register_backend("sfi", sfi)
    hook_torch_compile(sfi, _settle_options, make_methods, generating_part, refuse_own_cache)


def _settle_options(**keywords: Any) -> Config:
    config = checked_config(**keywords)
    # The steps run in a thread whose errors transformers only logs.
    if config.strict and dense_loop() == CONTINUOUS:
        tell_of_dense_loop(CONTINUOUS, is_strict=True)
    return config


def checked_config(mode: str | None = None, options: Config | Mapping[str, Any] | None = None) -> Config:
    if mode is not None:
        check_choice("mode", mode, inductor_modes())
    config = as_config(options)
    if config.tokenizer is None or hasattr(config.tokenizer, "convert_ids_to_tokens"):
        return config
    return replace(config, tokenizer=load_tokenizer(str(config.tokenizer)))


def _raising(error: Exception) -> Callable[..., Any]:
    """A graph that raises `error` when it runs. While compiling, Dynamo would bury or suppress it."""

    def fail(*inputs: Any) -> Any:
        raise error.with_traceback(None)

    return fail
