"""Questions about the nodes of a graph from Dynamo."""

import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from sfi_compile.kernels import DTYPES
from sfi_compile.passes.graph import Refusal
from sfi_compile.passes.graph.calls import op_name
from sfi_compile.passes.graph.memory import share_memory, write_count
from sfi_compile.torch_private.graphs import example_value

CASTS = ("to", "type", "type_as", "float", "half", "bfloat16")
RESHAPES = (
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("contiguous", "clone", "detach"),
)
PERMUTES = ("transpose", "swapaxes", "swapdims", "permute", "movedim", "moveaxis", "getattr", "mT", "numpy_T")
REPEATS = ("expand", "expand_as", "broadcast_to", "repeat_interleave", "repeat", "tile")
_PURE = frozenset(
    (
        *(*CASTS, *RESHAPES, *PERMUTES, *REPEATS, "getitem", "narrow", "index_select", "arange", "bool", "where"),
        *("invert", "logical_not", "and_", "or_", "eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "truediv"),
        *("mean", "sum", "masked_fill"),
    )
)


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


def is_same_view(first: fx.Node, second: fx.Node) -> bool:
    def geometry(value: Tensor) -> tuple[Any, ...]:
        strides = [stride for size, stride in zip(value.shape, value.stride(), strict=True) if not equal(size, 1)]
        return *value.shape, *strides, value.storage_offset()

    a, b = example_value(first), example_value(second)
    return share_memory(first, second) and a.dtype == b.dtype and equal(geometry(a), geometry(b))


def skip_no_ops(node: fx.Node) -> fx.Node:
    """The node before any calls that return their input unchanged, such as a full slice or a cast to its dtype."""
    while is_no_op(node):
        node = first_input(node)
    return node


def is_no_op(node: fx.Node) -> bool:
    return node.op != "placeholder" and isinstance(source := first_input(node), fx.Node) and is_same_view(node, source)


def numel(node: Any) -> Any:
    return math.prod(shape_of(node))


def first_input(node: fx.Node) -> Any:
    return argument(node, 0, "input")


def constant_of(value: Any) -> float | None:
    """A number, whether written as one or as a tensor made of one. Dynamo guards on it where it is a symbol."""
    if op_name(value) in ("tensor", "scalar_tensor", "as_tensor", "full", "new_full") and not shape_of(value):
        position = {"full": 1, "new_full": 2}.get(op_name(value), 0)
        return None if write_count(value) else constant_of(argument(value, position, "fill_value"))
    if is_cast(value):
        return None if write_count(value) else constant_of(first_input(value))
    if isinstance(value, fx.Node):
        value = example_value(value)
    return float(value) if isinstance(value, int | float | torch.SymFloat) else None


def is_number(value: Any) -> bool:
    number = example_value(value) if isinstance(value, fx.Node) else value
    return isinstance(number, int | float | torch.SymInt | torch.SymFloat)


def is_cast(node: Any) -> bool:
    """Whether it casts between the kernels' dtypes, on one device, and so changes a value by rounding at most."""
    if op_name(node) not in CASTS:
        return False
    values = example_value(node), example_value(first_input(node))
    return all(isinstance(each, Tensor) and each.dtype in DTYPES for each in values) and (
        values[0].device == values[1].device
    )


def is_reshape(node: Any) -> bool:
    """Whether it holds its input's elements in the same order, casts aside."""
    if is_cast(node):
        return True
    if op_name(node) not in (*RESHAPES, "getitem") or not isinstance(example_value(node), Tensor):
        return False
    source = first_input(node)
    if op_name(node) == "getitem":
        return share_memory(node, source) and equal(numel(node), numel(source))
    return example_value(node).dtype == example_value(source).dtype


def before_upcasts(node: fx.Node) -> fx.Node:
    while is_cast(node) and not write_count(node) and not write_count(source := first_input(node)):
        if example_value(node).dtype not in (torch.float32, example_value(source).dtype):
            break
        node = source
    return node


def asks_size(node: fx.Node) -> bool:
    return op_name(node) in ("size", "sym_size", "numel") or (node.target is getattr and node.args[1] in ("shape",))


def is_pure(node: fx.Node) -> bool:
    """Whether it is a common operation with no effect but its result. They are listed, since many others have one."""
    return op_name(node) in _PURE and "out" not in node.kwargs and not node.meta.get("unbacked_bindings")


def is_used(node: fx.Node, apart_from: Container[fx.Node] = ()) -> bool:
    """Whether anything but its size matters to a node outside `apart_from`."""
    return any(
        not (user in apart_from or asks_size(user)) and (not is_pure(user) or is_used(user)) for user in node.users
    )


def ancestors_of(node: fx.Node) -> set[fx.Node]:
    """The node, and all from which it is computed."""
    found, pending = {node}, [node]
    while pending:
        new = set(pending.pop().all_input_nodes) - found
        found |= new
        pending += new
    return found


def outputs_of(graph: fx.Graph) -> Sequence[Any]:
    outputs = graph.output_node().args[0]
    return outputs if isinstance(outputs, Sequence) else [outputs]


def require(condition: Any) -> None:
    if not condition:
        raise Refusal


def find_user(node: fx.Node, is_wanted: Callable[[fx.Node], bool]) -> fx.Node:
    for user in filter(is_wanted, node.users):
        return user
    raise Refusal


def only_user(node: fx.Node, name: str) -> fx.Node:
    require(len(node.users) == 1)
    return find_user(node, lambda user: op_name(user) == name)
