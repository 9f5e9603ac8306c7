"""Reasons to leave a layer dense that its graph does not show."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from sfi_compile.backend.dense_loops import CONTINUOUS, dense_loop
from sfi_compile.backend.model_config import position_limit
from sfi_compile.passes.layers import cache_index
from sfi_compile.passes.sites import Site
from sfi_compile.runtime.plan import SLIDING, Plan
from sfi_compile.torch_private.graphs import input_expression
from sfi_compile.torch_private.modules import module_calls
from sfi_compile.torch_private.tracing import owners_of, reads_training_mode


def objections_for(gm: fx.GraphModule) -> Callable[[Site], str | None]:
    """Only for use while Dynamo compiles `gm`."""
    is_training = functools.cache(reads_training_mode)
    model_config = functools.cache(lambda: _transformers_config(gm))

    def objection(site: Site) -> str | None:
        if dense_loop() == CONTINUOUS:
            return CONTINUOUS
        if is_training():
            return "the model is in training mode; call model.eval()"
        if model_config() is None or (index := cache_index(site.keys.graph_input)) is None:
            return None
        capacity = None if site.keys.appended else site.keys.view.shape[2]
        return SLIDING if _will_slide(model_config(), index, capacity) else None

    return objection


def with_sliding_layers(plan: Plan, gm: fx.GraphModule) -> Plan:
    """For a graph that shows neither which layer it is nor its cache's place."""
    is_placed = plan.has_layer_numbers or all(group.layers[0].cache_index is not None for group in plan.groups)
    if is_placed or (model_config := _transformers_config(gm)) is None:
        return plan
    count = getattr(model_config.get_text_config(decoder=True), "num_hidden_layers", 0)
    return replace(plan, sliding_layers=tuple(index for index in range(count) if _will_slide(model_config, index)))


def _transformers_config(gm: fx.GraphModule) -> Any:
    inputs = gm.graph.find_nodes(op="placeholder")
    weights = [node for node in inputs if "._parameters[" in input_expression(node)]
    owners = (owner for weight in weights for owner in owners_of(weight))
    for module in itertools.chain(owners, (module for module, *_ in module_calls())):
        config = getattr(module, "config", None) if isinstance(module, torch.nn.Module) else None
        if hasattr(config, "get_text_config"):
            return config
    return None


def _will_slide(model_config: Any, layer: int, capacity: Any = None) -> bool:
    """Until its window is full, such a layer looks like any other. A window that can never fill is none."""
    config = model_config.get_text_config(decoder=True)
    sliding, chunked = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    window = sliding or chunked
    if kinds := getattr(config, "layer_types", None):
        kind = kinds[layer] if layer < len(kinds) else ""
        window = chunked if "chunked" in kind else sliding if "sliding" in kind else None
    if not isinstance(window, int):
        return False
    if capacity is not None:
        return guard_or_false(capacity >= window)
    return window < (position_limit(model_config) or window + 1)
