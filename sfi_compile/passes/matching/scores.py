"""Reads what is done to the product of Q and K before the softmax, as cap(scale * product) + terms."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from sfi_compile.kernels.masks import masked_from
from sfi_compile.passes.graph import Refusal
from sfi_compile.passes.graph.calls import op_name, written_by
from sfi_compile.passes.graph.editor import Factors
from sfi_compile.passes.graph.memory import share_memory, writes_to
from sfi_compile.passes.graph.nodes import (
    argument,
    constant_of,
    equal,
    first_input,
    is_number,
    is_reshape,
    is_same_view,
    numel,
    shape_of,
)
from sfi_compile.passes.matching.masks import Broadcast, Term
from sfi_compile.torch_private.graphs import example_value

PRODUCTS = ("matmul", "bmm", "baddbmm", "einsum")
_MASKING_FILL = -1e4  # the mildest that models use
_MASKING_SCORE = -500  # what that may become, once it is scaled
_LARGEST_SHIFT = 100  # a larger one could move the scores down to a fill, or round them away
_AUGMENTED: dict[Any, str] = {
    operator.iadd: "add",
    operator.isub: "sub",
    operator.imul: "mul",
    operator.itruediv: "div",
}
_SYNONYMS = {
    **dict.fromkeys(("truediv", "divide", "true_divide"), "div"),
    **dict.fromkeys(("clamp", "clip", "clamp_min", "max", "maximum"), "floor"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    "multiply": "mul",
}
# How many arguments a step may take, and under which names. Torch has other forms, as in add(alpha, other).
_ARGUMENTS = {
    **dict.fromkeys(("mul", "div", "add", "sub", "matmul"), (2, {"input", "other"})),
    "bmm": (2, {"input", "mat2", "out_dtype"}),
    "baddbmm": (3, {"input", "batch1", "batch2", "alpha", "beta", "out_dtype"}),
    "einsum": (3, set()),
    "tanh": (1, {"input"}),
    "masked_fill": (3, {"input", "mask", "value"}),
    "where": (3, {"condition", "input", "other"}),
    "floor": (3, {"input", "min", "max", "other"}),
    "cat": (2, {"tensors", "dim"}),
}


@dataclass(frozen=True)
class Scores:
    parts: tuple[fx.Node, ...]  # the nodes that compute them, from the product on
    scale: Factors = ()  # inside the tanh, if there is one
    cap: Factors | None = None  # outside it
    query_factors: tuple[tuple[Broadcast, int], ...] = ()  # tensors that scale all of a query's scores alike
    terms: tuple[Term, ...] = ()
    sink_logits: Broadcast | None = None
    sink_is_first: bool = False
    is_shifted: bool = False  # by the same for all positions, which the softmax does not see
    masked_at: float | None = None  # the highest score that SFI takes for -inf, once there is a mask or a floor


def read_scores(node: Any, reader: fx.Node, product: fx.Node | None = None) -> Scores:
    """The scores in `node` as `reader` sees them, read back to `product`, or else to a matrix product."""
    if product is not None and node is product:
        return Scores((node,))
    changes = [write for write in writes_to(node, "the scores") if node < write < reader]
    if changes and not is_same_view(first_input(changes[-1]), node):
        raise Refusal("a part of the scores is changed in place")
    step = changes[-1] if changes else node
    name = _AUGMENTED.get(step.target) or op_name(step).removesuffix("_")
    name = _SYNONYMS.get(name, name)

    def earlier(*choices: Any) -> tuple[Scores, Any]:
        """The scores of the first choice that holds some, and the other choice."""
        refusals = []
        for source, other in zip(choices, choices[::-1], strict=True):
            if isinstance(example_value(source), torch.Tensor) and _holds_as_many(source, step, name):
                try:
                    return read_scores(source, step, product), other
                except Refusal as refusal:
                    refusals.append(refusal)
        raise refusals[0] if refusals else _unknown(step)

    check_arguments(step, name)
    if op_name(step) in PRODUCTS and product is None:
        scores = _product(step)
    elif is_reshape(step):
        scores, _ = earlier(first_input(step))
    elif read_step := _STEPS.get(name):
        scores = read_step(step, earlier)
    elif step.op == "placeholder":
        raise Refusal("the graph breaks between the product of Q and K and the softmax")
    else:
        raise _unknown(step)
    if not all(target in scores.parts or _is_scratch(target) for target in written_by(step)):
        raise Refusal("the scores are written into another tensor")
    return replace(scores, parts=(*scores.parts, node, step))


def check_arguments(step: fx.Node, name: str) -> None:
    if name in _ARGUMENTS and (len(step.args) > _ARGUMENTS[name][0] or step.kwargs.keys() - _ARGUMENTS[name][1]):
        raise _unknown(step)


def _is_scratch(node: fx.Node) -> bool:
    """Whether nobody would miss a write to the node."""
    is_own = node.op != "placeholder" and not any(share_memory(node, each) for each in node.all_input_nodes)
    return is_own and len(node.users) == 1


_Earlier = Callable[..., tuple[Scores, Any]]


def _unknown(step: fx.Node) -> Refusal:
    return Refusal(f"the scores go through {op_name(step)} in a way that SFI does not know")


def _holds_as_many(source: fx.Node, step: fx.Node, name: str) -> bool:
    if name == "cat":
        return not equal(shape_of(source)[-1], 1)
    return equal(shape_of(source)[-1:], shape_of(step)[-1:]) and equal(numel(source), numel(step))


def _product(node: fx.Node) -> Scores:
    if op_name(node) != "baddbmm":
        return Scores((node,))
    alpha, beta = (node.kwargs.get(name, 1) for name in ("alpha", "beta"))
    if constant_of(beta) not in (0, 1):
        raise _unknown(node)
    scores = Scores((node,), ((alpha, 1),))
    return scores if constant_of(beta) == 0 else _with_bias(node, scores, first_input(node))


def _floats(node: Any, reader: fx.Node) -> Broadcast:
    values = Broadcast.at(node, reader)
    if values.dtype == torch.bool:
        raise _unknown(reader)
    return values


def _scaled(node: fx.Node, scores: Scores, factor: Any, power: int) -> Scores:
    if scores.sink_logits is not None:
        raise _unknown(node)
    is_plain = scores.masked_at is None and scores.cap is None
    if not is_number(factor) and (constant := constant_of(factor)) is not None:
        factor = constant
    if not is_number(factor):
        if not is_plain or not equal(shape_of(factor)[-1:] or [1], [1]):
            raise _unknown(node)
        return replace(scores, query_factors=(*scores.query_factors, (_floats(factor, node), power)))
    # Any other factor would unmask what is masked, or leave a cap of 0.
    if not is_plain and not 0 < (constant_of(factor) or 0) < math.inf:
        raise _unknown(node)
    if scores.masked_at is not None:
        masked_at = scores.masked_at * (constant_of(factor) or 1) ** power
        if masked_at > _MASKING_SCORE:
            raise Refusal("masked scores are scaled down until they no longer mask")
        scores = replace(scores, masked_at=masked_at)
    more = ((factor, power),)
    terms = tuple(replace(term, factors=term.factors + more) for term in scores.terms)
    if scores.cap is None:
        return replace(scores, scale=scores.scale + more, terms=terms)
    return replace(scores, cap=scores.cap + more, terms=terms)


def _mul(node: fx.Node, earlier: _Earlier) -> Scores:
    return _scaled(node, *earlier(first_input(node), argument(node, 1, "other")), 1)


def _div(node: fx.Node, earlier: _Earlier) -> Scores:
    return _scaled(node, earlier(first_input(node))[0], argument(node, 1, "other"), -1)


def _tanh(node: fx.Node, earlier: _Earlier) -> Scores:
    scores, _ = earlier(first_input(node))
    if scores.terms or scores.cap is not None or scores.sink_logits is not None or scores.is_shifted:
        raise Refusal("the soft cap comes after a mask or a bias")
    return replace(scores, cap=(), masked_at=None)


def _with_term(node: fx.Node, scores: Scores, term: Term, masked_at: float) -> Scores:
    if scores.sink_logits is not None:
        raise _unknown(node)
    return replace(_masked_at(scores, masked_at), terms=(*scores.terms, term))


def _masked_at(scores: Scores, score: float) -> Scores:
    return replace(scores, masked_at=score if scores.masked_at is None else max(score, scores.masked_at))


def _with_bias(node: fx.Node, scores: Scores, bias: Any, negates: bool = False) -> Scores:
    values = _floats(bias, node)
    return _with_term(node, scores, Term(values, negates), masked_from(values.dtype))


def _add(node: fx.Node, earlier: _Earlier) -> Scores:
    scores, other = earlier(first_input(node), argument(node, 1, "other"))
    if not is_number(other):
        return _with_bias(node, scores, other)
    if (shift := constant_of(other)) is None or not abs(shift) <= _LARGEST_SHIFT:
        raise _unknown(node)
    return replace(scores, is_shifted=True)


def _sub(node: fx.Node, earlier: _Earlier) -> Scores:
    (scores, _), other = earlier(first_input(node)), argument(node, 1, "other")
    if is_number(other):
        raise _unknown(node)
    maximum = [other]
    while op_name(maximum[-1]) in ("getitem", "getattr", "detach", "unsqueeze"):
        maximum.append(first_input(maximum[-1]))
    if op_name(maximum[-1]) in ("max", "amax") and equal(shape_of(other)[-1:] or [1], [1]):
        return replace(scores, parts=(*scores.parts, *maximum), is_shifted=True)
    return _with_bias(node, scores, other, negates=True)


def _masked(node: fx.Node, scores: Scores, condition: Any, fill: Any, drops: bool) -> Scores:
    if (score := _masking_score(fill)) is None:
        raise Refusal("masked scores are filled with something other than a large negative number")
    return _with_term(node, scores, Term(Broadcast.at(condition, node), negates=drops), score)


def _masking_score(fill: Any) -> float | None:
    return constant if (constant := constant_of(fill)) is not None and constant <= _MASKING_FILL else None


def _masked_fill(node: fx.Node, earlier: _Earlier) -> Scores:
    return _masked(node, earlier(first_input(node))[0], argument(node, 1, "mask"), argument(node, 2, "value"), True)


def _where(node: fx.Node, earlier: _Earlier) -> Scores:
    names = ("input", "condition", "other") if node.op == "call_method" else ("condition", "input", "other")
    given = {name: argument(node, position, name) for position, name in enumerate(names)}
    drops = _masking_score(given["input"]) is not None
    kept, fill = (given["other"], given["input"]) if drops else (given["input"], given["other"])
    return _masked(node, earlier(kept)[0], given["condition"], fill, drops)


def _floor(node: fx.Node, earlier: _Earlier) -> Scores:
    """The scores after a floor as low as a mask, which only keeps a sum of masks finite."""
    floor = _masking_score(argument(node, 1, "min", node.kwargs.get("other")))
    if argument(node, 2, "max") is not None or floor is None:
        raise _unknown(node)
    return _masked_at(earlier(first_input(node))[0], floor)


def _cat(node: fx.Node, earlier: _Earlier) -> Scores:
    parts = argument(node, 0, "tensors")
    if len(parts) != 2 or argument(node, 1, "dim") not in (-1, len(shape_of(node)) - 1):
        raise _unknown(node)
    scores, sinks = earlier(*parts)
    if not equal(shape_of(sinks)[-1], 1) or scores.sink_logits is not None or scores.is_shifted:
        raise _unknown(node)
    return replace(scores, sink_logits=_floats(sinks, node), sink_is_first=sinks is parts[0])


_STEPS = {
    "mul": _mul,
    "div": _div,
    "tanh": _tanh,
    "add": _add,
    "sub": _sub,
    "masked_fill": _masked_fill,
    "where": _where,
    "floor": _floor,
    "cat": _cat,
}
