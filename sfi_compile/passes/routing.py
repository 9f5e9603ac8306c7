"""Folds a router's softmax and top-k into the launch of its experts, which saves several small launches."""

from contextlib import suppress

import torch
from torch import fx

from sfi_compile.passes.graph import Refusal
from sfi_compile.passes.graph.calls import op_name
from sfi_compile.passes.graph.nodes import argument, equal, only_user, require, shape_of
from sfi_compile.runtime import ops
from sfi_compile.torch_private.graphs import example_value


def fold_routing(graph: fx.Graph) -> None:
    for launch in graph.find_nodes(op="call_function", target=ops.experts):
        with suppress(Refusal):
            _fold(graph, launch)
            _skip_reshapes(graph, launch)


def _fold(graph: fx.Graph, launch: fx.Node) -> None:
    """Matches `topk(softmax(linear(...)))` in float32, whose values may be divided by their sum and then cast."""
    shares, chosen = (argument(launch, *place) for place in ((3, "shares"), (4, "chosen")))
    require(op_name(chosen) == "getitem" and chosen.args[1] == 1 and op_name(top := chosen.args[0]) == "topk")
    require(len(top.args) <= 3 and set(top.kwargs) <= {"k", "dim"} and argument(top, 2, "dim") in (None, -1))
    softmax = top.args[0]
    require(op_name(softmax) == "softmax" and argument(softmax, 1, "dim") == -1)
    require(example_value(softmax).dtype == torch.float32)
    steps, logits = [softmax, top, chosen], softmax.args[0]
    if op_name(logits) == "float":
        steps, logits = [logits, *steps], logits.args[0]
    require(op_name(logits) == "linear" and example_value(logits).itemsize == 2)
    require(equal(shape_of(logits)[1:], shape_of(argument(launch, 2, "down"))[:1]))

    tail, values = [], shares
    if op_name(values) == "to" and example_value(values).is_floating_point():
        tail, values = [values], values.args[0]
    if normalises := op_name(values) in ("truediv", "itruediv", "div", "div_") and not values.kwargs:
        division, (values, total) = values, values.args
        require(op_name(total) == "sum" and total.args == (values,) and total.kwargs == {"dim": -1, "keepdim": True})
        tail = [total, division, *tail]
    require(op_name(values) == "getitem" and values.args == (top, 0))
    steps += values, *tail
    # So nothing else reads or changes any of them.
    require(all(user in steps or user is launch for each in (logits, *steps) for user in each.users))

    launch.args = (*launch.args[:3], logits, None, launch.args[5], normalises)
    for step in sorted(steps, reverse=True):
        graph.erase_node(step)


def _skip_reshapes(graph: fx.Graph, launch: fx.Node) -> None:
    """Gives the router and the experts their tokens unflattened, so that the norms on either side can be folded."""
    router, result = argument(launch, 3, "shares"), only_user(launch, "getitem")
    require(len(result.users) == 1 and _is_reshape(restored := next(iter(result.users))))
    source, reshapes = _before_reshapes(argument(launch, 0, "hidden"))
    routed, others = _before_reshapes(router.args[0])
    require(routed is source and equal(shape_of(source), shape_of(restored)))
    require(all(user in (*reshapes, *others, launch, router) for each in (*reshapes, *others) for user in each.users))
    launch.update_arg(0, source)
    router.update_arg(0, source)
    result.meta.update(restored.meta)
    restored.replace_all_uses_with(result)
    for node in sorted({restored, *reshapes, *others}, reverse=True):
        graph.erase_node(node)


def _before_reshapes(node: fx.Node) -> tuple[fx.Node, list[fx.Node]]:
    reshapes = []
    while _is_reshape(node):
        reshapes.append(node)
        node = argument(node, 0, "input")
    return node, reshapes


def _is_reshape(node: fx.Node) -> bool:
    """Whether it only regroups the tokens."""
    if op_name(node) not in ("view", "reshape"):
        return False
    source = argument(node, 0, "input")
    return example_value(node).dtype == example_value(source).dtype and equal(
        shape_of(node)[-1:], shape_of(source)[-1:]
    )
