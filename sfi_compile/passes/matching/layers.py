"""Names and numbers for attention layers, for the report and for `dense_layers`."""

import re

from torch import fx

from sfi_compile.adapter.plan import LayerName
from sfi_compile.torch_private.graphs import input_expression
from sfi_compile.torch_private.modules import uncompiled_path

_ROOT = re.compile(r"^[LG]\['\w+'\](\[[^\]]*\])*\.?")


def name_layers(nodes: list[fx.Node]) -> dict[fx.Node, LayerName]:
    """Each node's name: its module's path, with its place among `nodes` where that is not enough."""
    paths = [_module_path(node) for node in nodes]
    return {
        node: LayerName(path, None if paths.count(path) == 1 else place)
        for place, (node, path) in enumerate(zip(nodes, paths, strict=True))
    }


def number_layers(names: list[LayerName]) -> list[int]:
    """The numbers of all a model's layers: the first that differs between their paths, or else their places."""
    numbers = [[int(part) for part in name.path.split(".") if part.isdigit()] for name in names]
    if not all(numbers) or any(name.place is not None for name in names):
        return list(range(len(names)))
    columns = list(zip(*numbers, strict=False))
    return list(next((column for column in columns if len(set(column)) > 1), columns[0] if columns else ()))


def cache_index(cache: fx.Node) -> int | None:
    """The index of a cache in a list, by which a layer that is compiled on its own may still show its number."""
    indices = re.findall(r"\.\w+\[(\d+)\]", input_expression(cache))
    return int(indices[-1]) if indices else None


def _module_path(node: fx.Node) -> str:
    stack = list(node.meta.get("nn_module_stack", {}).values())
    # A softmax may be a module of its own, inside the layer's.
    paths = [path for path, kind in stack if "Softmax" not in str(kind)]
    return uncompiled_path(_ROOT.sub("", paths[-1])) if paths else ""
