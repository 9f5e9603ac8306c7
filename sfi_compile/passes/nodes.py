"""Questions about the nodes of a graph from Dynamo."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from sfi_compile.torch_private import example_value


class Refusal(Exception):
    """Why an attention layer stays dense, worded to follow its name."""


def op_name(node: Any) -> str:
    """The name of what a node calls, the same for a method, a function and an ATen overload."""
    if not isinstance(node, fx.Node) or node.op not in ("call_function", "call_method"):
        return ""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return name.split(".")[0]


def argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def shape_of(node: Any) -> tuple[Any, ...]:
    value = example_value(node)
    return tuple(value.shape) if isinstance(value, Tensor) else ()


def equal(first: Any, second: Any) -> bool:
    """Whether two sizes, or sequences of sizes, are equal. Dynamo guards on the answer where they are symbols."""
    if isinstance(first, Sequence):
        return len(first) == len(second) and all(map(equal, first, second))
    return guard_or_false(first == second)


def share_memory(first: Any, second: Any) -> bool:
    a, b = example_value(first), example_value(second)
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.layout == b.layout and not a.is_sparse):
        return False
    return a.untyped_storage() is b.untyped_storage()


def is_same_view(first: fx.Node, second: fx.Node) -> bool:
    def geometry(value: Tensor) -> tuple[Any, ...]:
        strides = [stride for size, stride in zip(value.shape, value.stride(), strict=True) if not equal(size, 1)]
        return *value.shape, *strides, value.storage_offset()

    a, b = example_value(first), example_value(second)
    return share_memory(first, second) and a.dtype == b.dtype and equal(geometry(a), geometry(b))


def skip_no_ops(node: fx.Node) -> fx.Node:
    """Walk back over calls that return their input unchanged, such as a full slice or a cast to the same dtype."""
    while node.args and isinstance(source := node.args[0], fx.Node) and is_same_view(node, source):
        node = source
    return node


def in_place_writes(graph: fx.Graph) -> list[fx.Node]:
    """The nodes that write to their first argument."""
    augmented = (operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.iand, operator.ior)
    return [
        node
        for node in graph.nodes
        if node.args
        and (
            node.target is operator.setitem
            or node.target in augmented
            or (op_name(node).endswith("_") and node.target not in (operator.and_, operator.or_, operator.not_))
        )
    ]


def outputs_of(graph: fx.Graph) -> Sequence[Any]:
    outputs = graph.output_node().args[0]
    return outputs if isinstance(outputs, Sequence) else [outputs]
