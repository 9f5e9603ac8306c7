"""Compiles a graph one *piece* at a time: what lies between two attentions. Pieces that are alike share the code.

It pays under a CUDA graph, where calling each piece by itself costs the host nothing.
"""

import itertools
import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from sfi_compile.runtime import ops
from sfi_compile.torch_private.graphs import changes_modes, example_value, has_data_dependent_sizes
from sfi_compile.torch_private.tensors import inner_tensors, subclass_settings

Compiler = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]


@dataclass(frozen=True)
class _Piece:
    nodes: list[fx.Node]
    inputs: list[fx.Node]
    outputs: list[fx.Node]

    @classmethod
    def of(cls, nodes: list[fx.Node], sizes: list[fx.Node]) -> "_Piece":
        own = set(nodes)
        inputs = [*sizes, *(each for node in nodes for each in node.all_input_nodes if each not in own)]
        return cls(nodes, list(dict.fromkeys(inputs)), [node for node in nodes if not own.issuperset(node.users)])

    @property
    def form(self) -> Hashable:
        """A key that is equal for two pieces only if one's code is right for the other."""
        numbers = {node: f"%{number}" for number, node in enumerate((*self.inputs, *self.nodes))}
        calls = [(node.op, node.target, repr(fx.map_arg((node.args, node.kwargs), numbers.get))) for node in self.nodes]
        storages: dict[int, int] = {}
        operands = [_form_of(example_value(node), storages) for node in self.inputs]
        return *calls, *operands, *map(numbers.get, self.outputs)

    def as_module(self, root: fx.GraphModule) -> fx.GraphModule:
        graph, copies = fx.Graph(), {}
        for number, node in enumerate(self.inputs):
            copies[node] = graph.placeholder(f"input_{number}")
            copies[node].meta["example_value"] = example_value(node)
        for node in self.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in self.outputs))
        return fx.GraphModule(root, graph)


def compile_piecewise(graph_module: fx.GraphModule, compiler: Compiler) -> Callable[..., Any] | None:
    """The compiled graph, or None if no two pieces are alike, or more than tensors and sizes pass between them."""
    graph = graph_module.graph
    if has_data_dependent_sizes(graph) or any(map(changes_modes, graph.nodes)):
        return None
    sizes = [node for node in graph.find_nodes(op="placeholder") if isinstance(example_value(node), torch.SymInt)]
    runs = [(is_cut, list(nodes)) for is_cut, nodes in itertools.groupby([*graph.nodes], _stays_outside)]
    pieces = {nodes[0]: _Piece.of(nodes, sizes) for is_cut, nodes in runs if not is_cut}
    passed = (example_value(node) for each in pieces.values() for node in each.inputs)
    if not all(isinstance(value, Tensor | torch.SymInt) for value in passed):
        return None
    forms = {first: piece.form for first, piece in pieces.items()}
    if len(set(forms.values())) == len(forms):
        return None

    outer, compiled = fx.Graph(), dict[Hashable, Callable[..., Any]]()
    copies: dict[fx.Node, fx.Node] = {}
    for is_cut, nodes in runs:
        if is_cut:
            for node in nodes:
                copies[node] = outer.node_copy(node, copies.__getitem__)
            continue
        piece, form = pieces[nodes[0]], forms[nodes[0]]
        if form not in compiled:
            examples = [example_value(node) for node in piece.inputs]
            compiled[form] = _as_function(compiler(piece.as_module(graph_module), examples))
        results = outer.call_function(compiled[form], tuple(copies[node] for node in piece.inputs))
        for number, node in enumerate(piece.outputs):
            copies[node] = outer.call_function(operator.getitem, (results, number))
    return fx.GraphModule(graph_module, outer).forward


def _stays_outside(node: fx.Node) -> bool:
    """Whether it belongs to no piece. Attention takes its layer's number, and a weight's parts count as inputs."""
    is_part = node.target is getattr and node.all_input_nodes[0].op == "placeholder"
    return node.op in ("placeholder", "output") or node.target is ops.attend or is_part


def _form_of(value: Any, storages: dict[int, int]) -> str:
    """An input's form. `storages` numbers those that the inputs use, since a write shows in all that share one."""
    if not isinstance(value, Tensor):
        return str(value)
    geometry = value.shape, value.stride(), value.storage_offset(), value.dtype, value.device, value.requires_grad
    if parts := inner_tensors(value):
        return repr((type(value), geometry, subclass_settings(value), [_form_of(each, storages) for each in parts]))
    return repr((geometry, storages.setdefault(id(value.untyped_storage()), len(storages))))


def _as_function(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """The compiled piece as a plain function, since FX can call only what has a name."""

    def piece(*inputs: Any) -> Any:
        return compiled(*inputs)

    return piece
