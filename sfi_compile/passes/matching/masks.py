"""What a layer adds to its logits or masks them with, and the one mask that the ops take for all of it."""

import functools
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import fx

from sfi_compile.kernels.masks import masked_from
from sfi_compile.passes.graph import Refusal
from sfi_compile.passes.graph.calls import op_name
from sfi_compile.passes.graph.editor import Editor, Factors
from sfi_compile.passes.graph.memory import share_memory, write_count, writes_to
from sfi_compile.passes.graph.nodes import before_upcasts, equal, first_input, is_pure, shape_of, skip_no_ops
from sfi_compile.torch_private.graphs import example_value, is_plain_tensor, size_expression

_COMPARED_DEPTH = 8


class Values(Protocol):
    """A tensor that is broadcast against the scores."""

    @property
    def dtype(self) -> torch.dtype: ...

    def identity(self) -> Hashable:
        """A key that is equal for layers whose values are."""

    def varies_by_head(self, rows: Any) -> bool: ...

    def build(self, editor: Editor, rows: Any, query_heads: Any) -> fx.Proxy:
        """The values in the new graph, broadcastable to [B, H * G, 1, T]."""


@dataclass(frozen=True)
class Broadcast:
    node: fx.Node
    reader: fx.Node
    leading: tuple[Any, ...]  # the sizes of the scores' axes at `reader`, apart from the positions

    @classmethod
    def at(cls, node: fx.Node, reader: fx.Node) -> "Broadcast":
        value = example_value(node)
        is_usable = is_plain_tensor(value) and (value.dtype == torch.bool or value.is_floating_point())
        if not is_usable or value.device != example_value(reader).device:
            raise Refusal("the mask is not a plain bool or float tensor on attention's device")
        return cls(skip_no_ops(before_upcasts(node)), reader, shape_of(reader)[:-1])

    @property
    def dtype(self) -> torch.dtype:
        return example_value(self.node).dtype

    def identity(self) -> Hashable:
        return identity_of(self.node, self.reader), *map(str, self.leading)

    def varies_by_head(self, rows: Any) -> bool:
        value = example_value(self.node)
        own = zip(value.shape[:-1], value.stride()[:-1], strict=True)
        varies = [not (equal(size, 1) or equal(stride, 0)) for size, stride in own]
        has_rows = len(varies) == len(self.leading) > 0 and equal(self.leading[0], rows)
        return any(varies[has_rows:])

    def build(self, editor: Editor, rows: Any, query_heads: Any) -> fx.Proxy:
        proxy, shape = editor.proxy(self.node), shape_of(self.node)
        if not shape or equal(self.leading, (rows, query_heads, 1)):
            return proxy
        if self.varies_by_head(rows):
            return proxy.expand(*editor.sizes(self.leading), -1).reshape(*editor.sizes((rows, query_heads, 1)), -1)
        by_row = proxy[(slice(None), *[0] * (len(shape) - 2))] if len(shape) > 1 else proxy[None]
        return by_row[:, None, None]


@dataclass(frozen=True)
class Term:
    """One part of a mask. Floats are added, and bools say which positions to keep. `negates` subtracts or drops."""

    values: Values
    negates: bool = False
    factors: Factors = ()  # that the sum is multiplied by afterwards


def identity_of_mask(terms: Sequence[Term]) -> Hashable:
    return tuple((term.values.identity(), term.negates, term.factors) for term in terms)


def identity_of(value: Any, reader: fx.Node, depth: int = _COMPARED_DEPTH) -> Hashable:
    """A key that is equal for values computed alike from the same tensors, as when each layer slices one mask anew."""
    if isinstance(value, slice):
        value = ("slice", value.start, value.stop, value.step)
    if isinstance(value, list | tuple):
        return tuple(identity_of(each, reader, depth) for each in value)
    if not isinstance(value, fx.Node):
        return repr(value)
    if (size := size_expression(example_value(value))) is not None:
        return size
    changes = sum(write < reader for write in writes_to(value, "the mask"))
    if not depth or not is_pure(value) or (write_count(value) and not share_memory(value, first_input(value))):
        return value, changes
    return op_name(value), identity_of((value.args, tuple(value.kwargs.items())), value, depth - 1), changes


def build_mask(editor: Editor, terms: Sequence[Term], rows: Any, query_heads: Any) -> tuple[Any, Any]:
    """The mask for the trigger, and the same again if attention needs it too."""
    if not terms:
        return None, None
    built = [(term, _signed(term, term.values.build(editor, rows, query_heads))) for term in terms]
    added = [(term, values) for term, values in built if term.values.dtype != torch.bool]
    if len(added) == len(terms) == 1 and not terms[0].factors:
        return built[0][1], built[0][1]
    valid = functools.reduce(operator.and_, (_valid(term, values) for term, values in built))
    # Kernels read no bool mask, since they skip what is not valid. But that is for all heads alike.
    if not added and not any(term.values.varies_by_head(rows) for term in terms):
        return valid, None
    bias = sum((values.float() * editor.product(term.factors) for term, values in added), start=0.0)
    mask = editor.call(torch.where, valid, bias, -torch.inf)
    return mask, mask


def _signed(term: Term, values: Any) -> Any:
    if not term.negates:
        return values
    return ~values if term.values.dtype == torch.bool else -values


def _valid(term: Term, values: Any) -> Any:
    return values if term.values.dtype == torch.bool else values > masked_from(term.values.dtype)
