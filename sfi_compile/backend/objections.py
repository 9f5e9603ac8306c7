"""Reasons to leave a layer dense that its graph does not show."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from sfi_compile import torch_private
from sfi_compile.backend.generate import position_limit
from sfi_compile.passes.caches import SLIDING
from sfi_compile.passes.layers import cache_index
from sfi_compile.passes.sites import Site


def objections_for(gm: fx.GraphModule) -> Callable[[Site], str | None]:
    """Only for use while Dynamo compiles `gm`."""
    is_training = functools.cache(torch_private.reads_training_mode)
    model_config = functools.cache(lambda: _transformers_config(gm))

    def objection(site: Site) -> str | None:
        if is_training():
            return "the model is in training mode; call model.eval()"
        return SLIDING if model_config() is not None and _will_slide(site, model_config()) else None

    return objection


def _transformers_config(gm: fx.GraphModule) -> Any:
    inputs = gm.graph.find_nodes(op="placeholder")
    weights = [node for node in inputs if "._parameters[" in torch_private.input_expression(node)]
    for owner in (owner for weight in weights for owner in torch_private.owners_of(weight)):
        config = getattr(owner, "config", None) if isinstance(owner, torch.nn.Module) else None
        if hasattr(config, "get_text_config"):
            return config
    return None


def _will_slide(site: Site, model_config: Any) -> bool:
    """Until its window is full, such a layer looks like any other. A window that can never fill is none."""
    config, index = model_config.get_text_config(decoder=True), cache_index(site.keys.graph_input)
    windows = {name: getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")}
    window = next(filter(None, windows.values()), None)
    if kinds := getattr(config, "layer_types", None):
        kind = kinds[index] if index is not None and index < len(kinds) else ""
        window = windows["attention_chunk_size"] if "chunked" in kind else window if "sliding" in kind else None
    if not isinstance(window, int):
        return False
    if site.keys.appended is None:
        return guard_or_false(site.keys.view.shape[2] >= window)
    return window < (position_limit(model_config) or window + 1)
