"""Runs a decode step's linear layers on our kernel: those that share an input in one launch, with no weight copied."""

import itertools
import math
import operator
from collections import defaultdict

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from sfi_compile.kernels.linear import ALIGNMENT, PROJECTED_ROWS
from sfi_compile.passes.graph.calls import op_name
from sfi_compile.passes.graph.memory import write_count
from sfi_compile.passes.graph.nodes import argument
from sfi_compile.passes.norms import fold_norms
from sfi_compile.passes.routing import fold_routing
from sfi_compile.passes.weights import is_8_bit, stored_form
from sfi_compile.runtime import ops
from sfi_compile.torch_private.graphs import example_value, is_plain_tensor

_MOST_IN_A_LAUNCH = 4
_MOST_OUTPUTS = 2**19  # so that a grid's second axis can hold them


def fuse_projections(graph_module: fx.GraphModule, any_rows: bool = False) -> None:
    """Fuses the linear layers in a copy of Dynamo's graph, in place. `any_rows` lifts the limit on rows."""
    graph = graph_module.graph
    fold_routing(graph)
    by_input: dict[tuple[fx.Node, bool, torch.dtype], list[fx.Node]] = defaultdict(list)
    for node in [node for node in graph.nodes if _is_plain_linear(node) and (any_rows or _has_few_rows(node))]:
        weight = example_value(_weight(node))
        stored = weight.qdata if is_8_bit(weight) else weight
        by_input[argument(node, 0, "input"), _bias(node) is None, stored.dtype].append(node)
    for linears in by_input.values():
        _fuse(graph, linears)
    _hint_upcoming_weights(graph)
    fold_norms(graph)
    graph.lint()
    graph_module.recompile()


def _weight(linear: fx.Node) -> fx.Node:
    return argument(linear, 1, "weight")


def _bias(linear: fx.Node) -> fx.Node | None:
    return argument(linear, 2, "bias")


def _has_few_rows(linear: fx.Node) -> bool:
    return guard_or_false(math.prod(example_value(linear).shape[:-1]) <= PROJECTED_ROWS)


def _is_plain_linear(node: fx.Node) -> bool:
    if op_name(node) != "linear" or "out" in node.kwargs:
        return False
    source, stored = argument(node, 0, "input"), [each for each in (_weight(node), _bias(node)) if each is not None]
    result, _, weight, *bias = tensors = [example_value(each) for each in (node, source, *stored)]
    return (
        all(tensor.dtype == result.dtype for tensor in tensors)
        and all(is_plain_tensor(tensor) or (tensor is weight and is_8_bit(weight)) for tensor in tensors)
        and result.dtype in (torch.float16, torch.bfloat16)
        and not result.requires_grad
        # A launch takes the place of its first layer, so nothing that it reads may change on the way to the others.
        and not any(map(write_count, (source, *stored)))
        and all(
            each.op == "placeholder" and each < min(source.users) and example_value(each).is_contiguous()
            for each in stored
        )
        and weight.dim() == 2
        and all(each.shape == weight.shape[:1] for each in bias)
        and all(isinstance(size, int) and size % ALIGNMENT == 0 for size in weight.shape)
        and 0 < weight.numel() < 2**31
        and len(weight) <= _MOST_OUTPUTS
    )


def _fuse(graph: fx.Graph, linears: list[fx.Node]) -> None:
    if len(linears) == 2:
        for gate, up in (linears, linears[::-1]):
            if gating := _gating(gate, up):
                return _replace(graph, [gate, up], gating)
    for start in range(0, len(linears), _MOST_IN_A_LAUNCH):
        _replace(graph, linears[start : start + _MOST_IN_A_LAUNCH])


def _gating(gate: fx.Node, up: fx.Node) -> tuple[fx.Node, ...]:
    """The silu and the product, if the two results go nowhere else."""
    if len(gate.users) != 1 or len(up.users) != 1 or example_value(gate).shape != example_value(up).shape:
        return ()
    (silu,), (product,) = gate.users, up.users
    is_gating = (
        (op_name(silu), op_name(product)) == ("silu", "mul") and list(silu.users) == [product] and not product.kwargs
    )
    return (silu, product) if is_gating else ()


def _replace(graph: fx.Graph, linears: list[fx.Node], gating: tuple[fx.Node, ...] = ()) -> None:
    first, results = min(linears), gating[1:] or linears
    weights, scales = map(list, zip(*(stored_form(_weight(linear)) for linear in linears), strict=True))
    biases = [bias for linear in linears if (bias := _bias(linear)) is not None]
    with graph.inserting_before(first):
        arguments = (argument(first, 0, "input"), weights, biases, bool(gating))
        outputs = graph.call_function(ops.project, arguments, {"scales": scales} if all(scales) else {})
        for index, old in enumerate(results):
            new = graph.call_function(operator.getitem, (outputs, index))
            new.meta.update(old.meta)
            old.replace_all_uses_with(new)
    for node in (*reversed(gating), *linears):
        graph.erase_node(node)


def _hint_upcoming_weights(graph: fx.Graph) -> None:
    """Tells each large kernel which weight is read after it, so that it can start to fetch that as it ends."""
    large = [node for node in graph.nodes if node.target in (*ops.LAUNCHES, ops.attend)]
    for node, following in itertools.pairwise(large):
        if following.target is not ops.project or not (weight := following.args[1][0]) < node:
            continue
        if node.target in ops.LAUNCHES:
            node.update_kwarg("upcoming", weight)
        else:
            node.update_arg(len(node.args) - 2, weight)
