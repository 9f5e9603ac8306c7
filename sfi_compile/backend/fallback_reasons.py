"""Reasons to leave a layer dense that its graph does not show."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import fx

from sfi_compile.adapter.plan import Plan
from sfi_compile.models.config import config_among, layer_count, will_slide
from sfi_compile.models.hf_generate.dense_loops import CONTINUOUS, dense_loop
from sfi_compile.passes.matching.layers import cache_index
from sfi_compile.passes.matching.sites import Site
from sfi_compile.runtime.notices import SLIDING
from sfi_compile.torch_private.graphs import input_expression
from sfi_compile.torch_private.modules import module_calls
from sfi_compile.torch_private.tracing import owners_of, reads_training_mode


def fallback_reasons_for(gm: fx.GraphModule) -> Callable[[Site], str | None]:
    """A function that gives a site's fall-back reason, if any. It works only while Dynamo compiles `gm`."""
    is_training = functools.cache(reads_training_mode)
    model_config = functools.cache(lambda: _transformers_config(gm))

    def fallback_reason(site: Site) -> str | None:
        if dense_loop() == CONTINUOUS:
            return CONTINUOUS
        if is_training():
            return "the model is in training mode; call model.eval()"
        if model_config() is None or (index := cache_index(site.keys.graph_input)) is None:
            return None
        capacity = None if site.keys.appended else site.keys.view.shape[2]
        return SLIDING if will_slide(model_config(), index, capacity) else None

    return fallback_reason


def with_sliding_layers(plan: Plan, gm: fx.GraphModule) -> Plan:
    """The plan with the model's sliding layers, if its graph shows neither its layer's number nor its cache's place."""
    is_placed = plan.has_layer_numbers or all(group.layers[0].cache_index is not None for group in plan.groups)
    if is_placed or (model_config := _transformers_config(gm)) is None:
        return plan
    count = layer_count(model_config)
    return replace(plan, sliding_layers=tuple(index for index in range(count) if will_slide(model_config, index)))


def _transformers_config(gm: fx.GraphModule) -> Any:
    weights = (node for node in gm.graph.find_nodes(op="placeholder") if "._parameters[" in input_expression(node))
    owners = (owner for weight in weights for owner in owners_of(weight))
    return config_among(itertools.chain(owners, (module for module, *_ in module_calls())))
