"""Computes a step's rotary sines and cosines once. Inductor would compute them again in each layer, for Q and for K."""

import itertools

from torch import fx

from sfi_compile.passes.calls import op_name
from sfi_compile.runtime import ops
from sfi_compile.torch_private.graphs import example_value, is_plain_tensor


def share_rotary_angles(graph_module: fx.GraphModule) -> None:
    """Changes `graph_module`. Only what comes before the first attention can serve all layers."""
    for node in itertools.takewhile(lambda node: node.target is not ops.attend, graph_module.graph.nodes):
        if (name := op_name(node)) in ("sin", "cos") and len(node.args) == 1 and not node.kwargs:
            result = example_value(node)
            if is_plain_tensor(result) and not result.requires_grad:
                node.op, node.target, node.args = "call_function", ops.unfused, (*node.args, name)
    graph_module.recompile()
