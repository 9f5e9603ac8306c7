"""Names and numbers for attention layers, for the report and for `dense_layers`."""

import re
from dataclasses import dataclass

from torch import fx

from sfi_compile.torch_private import input_expression

_ROOT = re.compile(r"^[LG]\['\w+'\](\[[^\]]*\])*\.?")


@dataclass(frozen=True)
class Layer:
    name: str
    number: int | None  # None where the graph shows a lone layer and no module path places it


def name_layers(nodes: list[fx.Node], whole_model: bool) -> dict[fx.Node, Layer]:
    """A layer's number is the last one in its module path, or else its place among `nodes`."""
    paths = [_module_path(node) for node in nodes]
    layers = {}
    for place, (node, path) in enumerate(zip(nodes, paths, strict=True)):
        numbers = [int(part) for part in path.split(".") if part.isdigit()]
        is_unique = paths.count(path) == 1
        name = (path or "attention") if is_unique else f"{path or 'attention'}[{place}]"
        fallback = place if whole_model or len(nodes) > 1 else None
        layers[node] = Layer(name, numbers[-1] if numbers and is_unique else fallback)
    return layers


def placed_by_cache(layer: Layer, cache: fx.Node) -> Layer:
    """A layer compiled on its own may still show its number, as the index of its cache in a list."""
    indices = re.findall(r"\.\w+\[(\d+)\]", input_expression(cache))
    return Layer(f"{layer.name}[{indices[-1]}]", int(indices[-1])) if layer.number is None and indices else layer


def _module_path(node: fx.Node) -> str:
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return _ROOT.sub("", stack[-1][0]) if stack else ""
