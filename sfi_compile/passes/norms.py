"""Folds a residual sum and the RMS norm after it into the launches on either side, which saves their launch."""

import operator
from contextlib import suppress
from typing import Any

import torch
from torch import fx

from sfi_compile.passes.graph import Refusal
from sfi_compile.passes.graph.calls import op_name
from sfi_compile.passes.graph.memory import write_count
from sfi_compile.passes.graph.nodes import argument, equal, find_user, only_user, require, shape_of
from sfi_compile.runtime import ops
from sfi_compile.torch_private.graphs import example_value, is_plain_tensor


def fold_norms(graph: fx.Graph) -> None:
    # Once, since each change to the graph would have all its writes counted again.
    written = set(filter(write_count, graph.nodes))
    for launch in [node for node in graph.nodes if node.target in ops.LAUNCHES]:
        with suppress(Refusal):
            _fold(graph, launch, written)


def _fold(graph: fx.Graph, launch: fx.Node, written: set[fx.Node]) -> None:
    if launch.target is ops.project:
        _, weights, _, gated = launch.args
        require(isinstance(weights, list) and len(weights) == 1 and not gated)
    result = only_user(launch, "getitem")
    total = only_user(result, "add")
    residual = _other_operand(total, result)
    require(isinstance(residual, fx.Node) and residual < launch and equal(shape_of(residual), shape_of(result)))
    steps, epsilon, gain = _rms_norm(total)
    readers = list(steps[-1].users)
    require(all(each.target in ops.LAUNCHES and each.all_input_nodes[0] is steps[-1] for each in readers))
    # The sum times the gain is stored before it is scaled down, which could overflow float16.
    tensors = [example_value(each) for each in (result, residual, gain, steps[-2], steps[-1])]
    require(all(is_plain_tensor(tensor) and tensor.dtype == torch.bfloat16 for tensor in tensors))
    require(gain.op == "placeholder" and gain < launch and tensors[2].is_contiguous())
    require(equal(shape_of(gain), shape_of(result)[-1:]) and written.isdisjoint((residual, total, gain, *steps)))

    launch.kwargs = {**launch.kwargs, "residual": residual, "norm_weight": gain}
    with graph.inserting_after(result):
        weighted, squares = (graph.call_function(operator.getitem, (launch, index)) for index in (1, 2))
    for reader in readers:
        reader.update_arg(0, weighted)
        reader.kwargs = {**reader.kwargs, "squares": squares, "epsilon": epsilon}
    for step in reversed(steps):
        graph.erase_node(step)
    total.replace_all_uses_with(result)
    graph.erase_node(total)


def _rms_norm(source: fx.Node) -> tuple[list[fx.Node], float, fx.Node]:
    """The nodes of `gain * (x * rsqrt(x.pow(2).mean(-1, keepdim=True) + epsilon)).to(...)`, with x in float32."""
    wide = find_user(source, lambda user: op_name(user) in ("to", "float") and user.args[0] is source)
    require(example_value(wide).dtype == torch.float32 and len(wide.users) == 2)
    square = find_user(wide, lambda user: op_name(user) == "pow" and user.args == (wide, 2) and not user.kwargs)
    mean = only_user(square, "mean")
    require(argument(mean, 1, "dim") == -1 and argument(mean, 2, "keepdim") is True and "dtype" not in mean.kwargs)
    shifted = only_user(mean, "add")
    epsilon = _other_operand(shifted, mean)
    scale = only_user(shifted, "rsqrt")
    normed = only_user(scale, "mul")
    narrow = only_user(normed, "to")
    output = only_user(narrow, "mul")
    gain = _other_operand(output, narrow)
    require(isinstance(epsilon, float) and _other_operand(normed, scale) is wide and isinstance(gain, fx.Node))
    require(narrow.args[0] is normed and len({example_value(each).device for each in (source, wide, narrow)}) == 1)
    return [wide, square, mean, shifted, scale, normed, narrow, output], epsilon, gain


def _other_operand(node: fx.Node, known: fx.Node) -> Any:
    require(len(node.args) == 2 and not node.kwargs)
    return node.args[node.args[0] is known]
