"""Follows K or V from the tensor that holds it, through reshapes, transposes and repeats, to where it is multiplied.

On the way, each axis is a list of factors, outermost first: an axis of the source, or None for a repeat.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from sfi_compile.adapter.plan import CacheAxes
from sfi_compile.passes.graph import Refusal
from sfi_compile.passes.graph.calls import op_name
from sfi_compile.passes.graph.editor import Factors
from sfi_compile.passes.graph.memory import share_memory
from sfi_compile.passes.graph.nodes import (
    PERMUTES,
    REPEATS,
    argument,
    equal,
    first_input,
    is_no_op,
    is_number,
    is_reshape,
    shape_of,
)
from sfi_compile.torch_private.graphs import example_value

_Axis = list[tuple[int | None, Any]]
_POWERS = {"mul": 1, "truediv": -1, "div": -1}


@dataclass(frozen=True)
class Operand:
    """K or V as one product takes it."""

    node: fx.Node
    reader: fx.Node
    leading: tuple[Any, ...]  # the sizes of the scores' axes, apart from the positions
    leading_axes: tuple[int | None, ...]  # the operand's axis for each, if it has one
    length_axis: int
    size_axis: int


@dataclass(frozen=True)
class View:
    source: fx.Node
    axes: CacheAxes
    shape: tuple[Any, Any, Any, Any]  # B, H, T, D


def path_to(node: fx.Node) -> list[fx.Node]:
    """The nodes from the earliest tensor whose elements `node` only moves, repeats or scales, to `node`."""
    path = [node]
    while _moves(path[-1]) or _scales(path[-1]):
        path.append(first_input(path[-1]))
    return path[::-1]


def factors_on(path: list[fx.Node]) -> Factors:
    return tuple((node.args[1], _POWERS[op_name(node)]) for node in path[1:] if _scales(node))


def find_view(operand: Operand, path: list[fx.Node]) -> View:
    """The [B, H, T, D] view of a tensor on `path` in which each head serves neighbouring query heads."""
    size = shape_of(operand.node)[operand.size_axis]
    for start, source in enumerate(path):
        if not share_memory(source, path[0]):
            break
        for head_size in (None, int(size)):
            if view := _view_from(operand, path[start:], head_size):
                return view
    raise Refusal("K or V is rearranged in a way that is not one head for each group of neighbouring query heads")


def _scales(node: fx.Node) -> bool:
    return op_name(node) in _POWERS and len(node.args) == 2 and not node.kwargs and is_number(node.args[1])


def _moves(node: fx.Node) -> bool:
    name = op_name(node)
    if not name or not isinstance(example_value(first_input(node)), Tensor):
        return False
    if name == "repeat_interleave":
        return is_number(argument(node, 1, "repeats")) and argument(node, 2, "dim") is not None
    if name == "getattr":
        return node.args[1] in ("mT", "T", "data")
    return name in PERMUTES or name in REPEATS or is_reshape(node) or is_no_op(node)


def _view_from(operand: Operand, path: list[fx.Node], head_size: int | None) -> View | None:
    sizes = shape_of(path[0])
    if head_size is not None:
        if not sizes or not equal(sizes[-1] % head_size, 0):
            return None
        sizes = (*sizes[:-1], sizes[-1] // head_size, head_size)
    axes = _regrouped([[] if equal(size, 1) else [(axis, size)] for axis, size in enumerate(sizes)], shape_of(path[0]))
    for node in path[1:]:
        axes = None if axes is None else _after(node, axes)
    if axes is None:
        return None

    leading = [
        _repeated([] if axis is None else axes[axis], size)
        for axis, size in zip(operand.leading_axes, operand.leading, strict=True)
    ]
    order = [axis for factors in leading for axis, _ in factors]
    stored = [axis for axis in order if axis is not None]
    match axes[operand.length_axis], axes[operand.size_axis]:
        case [(int(length), _)], [(int(size), _)] if len(stored) <= 2 and order[: len(stored)] == stored:
            pass
        case _:
            return None
    # A lone axis could be either. Rows are the safe guess, since they share nothing.
    is_rows = stored == [0] or (len(leading) >= 3 and bool(leading[0]))
    outer = stored if len(stored) == 2 else [*stored, None, None][:2] if is_rows else [None, None, *stored][-2:]
    spare = (axis for axis in range(len(sizes)) if axis not in (*stored, length, size))
    rows, heads = (next(spare, None) if axis is None else axis for axis in outer)
    shape = (*(1 if axis is None else sizes[axis] for axis in (rows, heads)), sizes[length], sizes[size])
    return View(path[0], CacheAxes((rows, heads, length, size), len(sizes), head_size), shape)  # type: ignore[arg-type]


def _after(node: fx.Node, axes: list[_Axis]) -> list[_Axis] | None:
    name, shape = op_name(node), shape_of(node)
    if name in PERMUTES:
        return [axes[axis] for axis in _permutation(node)]
    if name in REPEATS:
        padded: list[_Axis] = [[] for _ in range(len(shape) - len(axes))] + axes
        is_tiled = name in ("repeat", "tile")
        return [_repeated(factors, size, is_tiled) for factors, size in zip(padded, shape, strict=True)]
    return _regrouped(axes, shape)


def _permutation(node: fx.Node) -> list[int]:
    """The node's order of axes, found by running it on a tensor whose sizes number them."""
    numbered = torch.empty(tuple(range(len(shape_of(node)))), device="meta")
    source = first_input(node)
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: numbered if each is source else _integer(each))
    function = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
    return list(function(*args, **kwargs).shape)


def _integer(node: fx.Node) -> Any:
    return int(example_value(node))


def _repeated(factors: _Axis, size: Any, is_tiled: bool = False) -> _Axis:
    held = math.prod(count for _, count in factors)
    if equal(held, size):
        return factors
    return [(None, size // held), *factors] if is_tiled else [*factors, (None, size // held)]


def _regrouped(axes: list[_Axis], shape: tuple[Any, ...]) -> list[_Axis] | None:
    """The factors as the axes of a new shape, or None if that would split one."""
    factors = (factor for axis in axes for factor in axis)
    regrouped = []
    for size in shape:
        axis: _Axis = []
        while not equal(math.prod(count for _, count in axis), size):
            if (factor := next(factors, None)) is None:
                return None
            axis.append(factor)
        regrouped.append(axis)
    return regrouped
