"""Walks back from attention's K or V, through the repeat for grouped queries, to the cache and its write."""

import math
from dataclasses import dataclass

from torch import fx

from sfi_compile.passes.nodes import (
    Refusal,
    argument,
    equal,
    is_same_view,
    op_name,
    outputs_of,
    shape_of,
    share_memory,
    skip_no_ops,
)
from sfi_compile.torch_private import write_count

_RESHAPES = ("reshape", "view", "flatten", "unsqueeze")
_ASSEMBLED = "K or V is assembled in this step instead of being read from a cache, as in latent attention"


@dataclass(frozen=True)
class Cache:
    tensor: fx.Node  # [B, H, T, D], as attention reads it but not repeated
    graph_input: fx.Node  # the cache as it enters the graph
    graph_output: int | None  # where a cache that grows by cat leaves the graph


class FirstToken(Exception):
    """The cache is created in this graph, so this is the prefill of a one-token prompt."""


def find_cache(operand: fx.Node, attention: fx.Node, writes: list[fx.Node]) -> Cache:
    operand = skip_no_ops(operand)
    tensor, first_reader = _unrepeat(operand) or (operand, attention)
    if write_count(operand) and not share_memory(operand, tensor):
        raise Refusal("K or V is changed after it is repeated for the query heads")
    if op_name(tensor) in ("cat", "concat", "concatenate"):
        return _growing_cache(tensor)
    return _preallocated_cache(tensor, first_reader, [write for write in writes if share_memory(write.args[0], tensor)])


def _unrepeat(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """If each head of some tensor appears several times in a row in `node`: that tensor, and the node that reads it."""
    if op_name(node) == "repeat_interleave":
        is_uniform = not shape_of(argument(node, 1, "repeats"))
        source = argument(node, 0, "input")
        return (skip_no_ops(source), node) if is_uniform and argument(node, 2, "dim") in (1, -3) else None

    # [B, H, T, D] → [B, H, 1, T, D] → [B, H, G, T, D] → [B, H * G, T, D]
    if op_name(node) not in _RESHAPES or op_name(expanded := argument(node, 0, "input")) != "expand":
        return None
    unsqueezed = expanded.args[0]
    if len(shape_of(expanded)) != 5 or not (op_name(unsqueezed) in _RESHAPES or _only_adds_axes(unsqueezed)):
        return None
    source = argument(unsqueezed, 0, "input")
    rows, heads, group, length, size = shape_of(expanded)
    shapes = [shape_of(source), shape_of(unsqueezed), shape_of(node)]
    expected = [(rows, heads, length, size), (rows, heads, 1, length, size), (rows, heads * group, length, size)]
    is_view = share_memory(source, unsqueezed)
    return (skip_no_ops(source), node) if is_view and equal(shapes, expected) else None


def _only_adds_axes(node: fx.Node) -> bool:
    if op_name(node) != "getitem" or not isinstance(index := node.args[1], tuple):
        return False
    return all(entry is None or entry is Ellipsis or entry == slice(None) for entry in index)


def _growing_cache(cat: fx.Node) -> Cache:
    parts = argument(cat, 0, "tensors")
    if not isinstance(parts, list | tuple) or len(parts) != 2 or argument(cat, 1, "dim", 0) not in (2, -2):
        raise Refusal(_ASSEMBLED)
    past, new = skip_no_ops(parts[0]), parts[1]
    if past.op != "placeholder" or not equal(shape_of(new)[2:3], [1]) or write_count(past) or write_count(cat):
        raise Refusal("K or V is not a cache with one position appended")
    for index, output in enumerate(outputs_of(cat.graph)):
        if isinstance(output, fx.Node) and skip_no_ops(output) is cat:
            return Cache(cat, past, index)
    raise Refusal("the cache does not keep all its positions, as in a sliding window")


def _preallocated_cache(tensor: fx.Node, first_reader: fx.Node, writes: list[fx.Node]) -> Cache:
    if not write_count(tensor):
        raise Refusal("K or V is not a cache that this step writes, as in cross-attention")
    inputs = [node for node in tensor.graph.find_nodes(op="placeholder") if share_memory(node, tensor)]
    written_once = len(writes) == 1 and write_count(tensor) == 1 and writes[0] < first_reader
    if not inputs:
        is_fresh = op_name(tensor) in ("zeros", "empty", "new_zeros", "new_empty")
        if is_fresh and written_once and _writes_one_position(writes[0], tensor):
            raise FirstToken
        raise Refusal(_ASSEMBLED)
    if len(inputs) != 1 or not is_same_view(inputs[0], tensor):
        raise Refusal("K or V is a slice or a transpose of its cache")
    if not written_once:
        raise Refusal("the cache is not written exactly once before attention")
    if not _writes_one_position(writes[0], tensor):
        raise Refusal("the step overwrites more than one cache position, as in a full sliding window")
    return Cache(tensor, inputs[0], None)


def _writes_one_position(write: fx.Node, cache: fx.Node) -> bool:
    rows, heads, _, size = shape_of(cache)
    return any(equal(math.prod(shape_of(source)), rows * heads * size) for source in write.all_input_nodes[1:])
