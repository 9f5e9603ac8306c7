"""One description of attention, read from SDPA or from two matrix products around a softmax."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from sfi_compile.passes.graph import Refusal
from sfi_compile.passes.graph.calls import bare_name, is_foreign, op_name
from sfi_compile.passes.graph.memory import write_count
from sfi_compile.passes.graph.nodes import (
    argument,
    constant_of,
    equal,
    first_input,
    is_reshape,
    is_used,
    numel,
    shape_of,
)
from sfi_compile.passes.matching.masks import Broadcast, Term
from sfi_compile.passes.matching.operands import Operand
from sfi_compile.passes.matching.scores import PRODUCTS, Scores, check_arguments, read_scores

SDPA = "scaled_dot_product_attention"
SOFTMAXES = ("softmax", "_safe_softmax", "special_softmax")
_DROPOUT = "attention dropout is on; call model.eval()"
_PRODUCT = "the products around the softmax are not those of attention"
_MOST_HOPS = 8

_Labels = Sequence[Hashable]  # of a tensor's axes, as in einsum


@dataclass(frozen=True)
class Spelling:
    result: fx.Node
    query: fx.Node
    keys: Operand
    values: Operand
    scores: Scores
    parts: tuple[fx.Node, ...]  # all that the rewrite makes needless, but for the way from the cache
    has_default_scale: bool = False
    query_order: tuple[int, ...] = ()  # puts the query's axes in the scores' order, the head's last
    result_order: tuple[int, ...] = ()  # the result's axes, from the scores' leading ones and then V's last


def fused_spelling(node: fx.Node, result: fx.Node, scores: Scores, has_default_scale: bool) -> Spelling:
    """The spelling of a node that takes Q, K and V as SDPA does."""
    query, key, value = (argument(node, index, name) for index, name in enumerate(("query", "key", "value")))
    leading = shape_of(result)[:-1]

    def operand(tensor: fx.Node) -> Operand:
        ndim = len(shape_of(tensor))
        axes = [axis if axis >= 0 else None for axis in range(ndim - 1 - len(leading), ndim - 2)]
        return Operand(tensor, node, leading, (*axes, None), ndim - 2, ndim - 1)

    keys, values = operand(key), operand(value)
    return Spelling(result, query, keys, values, scores, (node, result), has_default_scale=has_default_scale)


def check_is_torchs(node: fx.Node) -> None:
    if is_foreign(node):
        raise Refusal(f"{op_name(node)} is not torch's {bare_name(node)}, so SFI cannot know what it computes")


def read_sdpa(node: fx.Node) -> Spelling:
    mask, scale = argument(node, 3, "attn_mask"), argument(node, 6, "scale")
    if constant_of(argument(node, 4, "dropout_p", 0)) != 0:
        raise Refusal(_DROPOUT)
    if argument(node, 5, "is_causal", False) is not False:
        raise Refusal("is_causal=True lets a single query see the first position only")
    terms = () if mask is None else (Term(Broadcast.at(mask, node)),)
    return fused_spelling(node, node, Scores((), () if scale is None else ((scale, 1),), terms=terms), scale is None)


def path_to_product(node: fx.Node, hops: int = _MOST_HOPS) -> list[fx.Node] | None:
    """The nodes from a softmax to the matrix product that it feeds. A router's or a sampler's feeds none."""
    for user in node.users if hops else ():
        if bare_name(user) in PRODUCTS:
            return [node, user]
        may_pass = bare_name(user) in ("dropout", "getitem", "mul") or is_reshape(user)
        if may_pass and len(shape_of(user)) >= 2 and (rest := path_to_product(user, hops - 1)):
            return [node, *rest]
    return None


def read_softmax(softmax: fx.Node) -> Spelling:
    if argument(softmax, 1, "dim") not in (-1, len(shape_of(softmax)) - 1):
        raise Refusal("the softmax is not over the last axis")
    if (path := path_to_product(softmax)) is None:
        raise Refusal("the graph breaks between the softmax and the product with V")
    scores = read_scores(first_input(softmax), softmax)
    *weights, result = path
    check_is_torchs(result)
    check_arguments(result, op_name(result))
    _check_weights(weights, scores)
    query, query_order, keys = _first_product(scores.parts[0])
    values, result_order = _second_product(result, weights[-1])
    parts = (*scores.parts, *path)
    if not equal(math.prod(keys.leading), math.prod(values.leading)):
        raise Refusal(_PRODUCT)
    if any(is_used(node, apart_from=parts) for node in parts[:-1]):
        raise Refusal("the attention weights are needed too, as with output_attentions=True or at a graph break")
    return Spelling(result, query, keys, values, scores, parts, query_order=query_order, result_order=result_order)


def _check_weights(path: list[fx.Node], scores: Scores) -> None:
    has_sink = scores.sink_logits is not None
    for node in path[1:]:
        source = first_input(node)
        if op_name(node) == "dropout":
            if (
                argument(node, 2, "training", node.kwargs.get("train", True))
                and constant_of(argument(node, 1, "p")) != 0
            ):
                raise Refusal(_DROPOUT)
        elif has_sink and _drops_sink(node, scores.sink_is_first):
            has_sink = False
        elif not (is_reshape(node) and equal(shape_of(node)[-1], shape_of(source)[-1])):
            raise Refusal("the attention weights are changed after the softmax")
    if has_sink or any(map(write_count, path)):
        raise Refusal("the attention weights are changed after the softmax")


def _drops_sink(node: fx.Node, is_first: bool) -> bool:
    *leading, length = shape_of(first_input(node))
    if op_name(node) != "getitem" or not equal(shape_of(node), (*leading, length - 1)):
        return False
    last = node.args[1][-1] if isinstance(node.args[1], tuple) else None
    return isinstance(last, slice) and last.start in ((1,) if is_first else (None, 0))


def _labelled(product: fx.Node) -> tuple[list[tuple[fx.Node, _Labels]], _Labels]:
    """A product's two operands with their labels, and its result's."""
    ndim = len(shape_of(product))
    if op_name(product) == "einsum":
        equation, *nodes = product.args
        nodes = list(nodes[0]) if len(nodes) == 1 and isinstance(nodes[0], list | tuple) else nodes
        terms = str(equation).replace(" ", "").replace("->", ",").split(",")
    else:
        names = {"baddbmm": ("input", "batch1", "batch2"), "bmm": ("input", "mat2")}.get(op_name(product))
        nodes = [argument(product, position, name) for position, name in enumerate(names or ("input", "other"))][-2:]
        terms = ["...mk", "...kn", "...mn"]
    if len(nodes) != 2 or len(terms) != 3:
        raise Refusal(_PRODUCT)
    ndims = (*(len(shape_of(node)) for node in nodes), ndim)
    *labels, result = (_labels(term, ndim) for term, ndim in zip(terms, ndims, strict=True))
    return list(zip(nodes, labels, strict=True)), result  # type: ignore[arg-type]


def _labels(term: str, ndim: int) -> _Labels:
    before, _, after = term.partition("...")
    labels = [*before, *range(len(before) + len(after) - ndim, 0), *after]
    if not len(set(labels)) == len(labels) == ndim:
        raise Refusal(_PRODUCT)
    return labels


def _operand(node: fx.Node, own: _Labels, reader: fx.Node, leading: dict[Any, Any], length: Any, size: Any) -> Operand:
    if set(own) - set(leading) != {length, size}:
        raise Refusal(_PRODUCT)
    axes = tuple(own.index(label) if label in own else None for label in leading)
    return Operand(node, reader, tuple(leading.values()), axes, own.index(length), own.index(size))


def _first_product(product: fx.Node) -> tuple[fx.Node, tuple[int, ...], Operand]:
    operands, (*leading, length) = _labelled(product)
    (query, query_labels), (keys, key_labels) = sorted(operands, key=lambda operand: length in operand[1])
    summed = [label for label in query_labels if label not in leading]
    if len(summed) != 1 or summed == [length]:
        raise Refusal(_PRODUCT)
    order = tuple(query_labels.index(label) for label in (*leading, *summed) if label in query_labels)
    sizes = dict(zip(leading, shape_of(product), strict=False))
    return query, order, _operand(keys, key_labels, product, sizes, length, summed[0])


def _second_product(product: fx.Node, weights: fx.Node) -> tuple[Operand, tuple[int, ...]]:
    operands, result = _labelled(product)
    (first, (*leading, length)), (values, value_labels) = sorted(operands, key=lambda each: each[0] is not weights)
    new = [label for label in result if label not in leading]
    is_sum_over_positions = len(new) == 1 and length not in result and len(result) == len(leading) + 1
    if first is not weights or op_name(product) == "baddbmm" or not is_sum_over_positions:
        raise Refusal(_PRODUCT)
    if not equal(numel(product), math.prod(shape_of(weights)[:-1]) * shape_of(product)[result.index(new[0])]):
        raise Refusal(_PRODUCT)
    sizes = dict(zip(leading, shape_of(weights), strict=False))
    order = tuple([*leading, *new].index(label) for label in result)
    return _operand(values, value_labels, product, sizes, length, new[0]), order
