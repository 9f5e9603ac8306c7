"""Edits a copy of a graph from Dynamo, in terms of the original's nodes."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx

from sfi_compile.passes.graph.nodes import asks_size, is_pure
from sfi_compile.torch_private.graphs import compute_size, copy_graph_module, example_value, size_expression

Factors = tuple[tuple[Any, int], ...]  # numbers, or nodes that hold one, each with a power of 1 or -1


class Editor:
    """A copy of a graph. Operations on the proxies that it hands out become nodes at its insertion point."""

    def __init__(self, original: fx.GraphModule) -> None:
        self.module, self.copies = copy_graph_module(original)
        self.graph = self.module.graph
        self.needless: set[fx.Node] = set()  # copies that `finish` erases, unless something still uses them
        self._tracer = fx.proxy.GraphAppendingTracer(self.graph)
        # Backwards, so that each symbol keeps the first node that holds it.
        sizes = ((size_expression(example_value(node)), node) for node in reversed(original.graph.nodes))
        self._symbols = {size: self.proxy(node) for size, node in sizes if size is not None and size.is_Symbol}

    def proxy(self, value: Any) -> Any:
        """`value`, with a proxy for each node in it."""
        return fx.map_arg(value, self._proxy_of)

    def _proxy_of(self, node: fx.Node) -> Any:
        return fx.Proxy(self.copies.get(node, node), self._tracer)

    def call(self, function: Any, *args: Any, name: str | None = None) -> fx.Proxy:
        return self._tracer.create_proxy("call_function", function, self.proxy(args), {}, name=name)

    def repeat(self, node: fx.Node, args: Any, kwargs: Any) -> fx.Proxy:
        return self._tracer.create_proxy(node.op, node.target, args, kwargs)

    def can_compute(self, size: Any) -> bool:
        return is_made_of(size, self._symbols)

    def size(self, size: Any) -> Any:
        return compute_size(size, self._symbols) if isinstance(size, torch.SymInt) else size

    def sizes(self, sizes: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(map(self.size, sizes))

    def product(self, factors: Factors) -> Any:
        above, below = ([self.proxy(value) for value, power in factors if power == side] for side in (1, -1))
        return math.prod(above, start=1.0) / math.prod(below)

    def replace(self, old: fx.Node, new: fx.Proxy) -> None:
        new.node.meta.update(old.meta)
        self.copies[old].replace_all_uses_with(new.node)
        self.copies[old] = new.node

    def finish(self) -> fx.GraphModule:
        erasable = set(self.needless)
        for node in self.graph.nodes:
            if not erasable.isdisjoint(node.all_input_nodes) and is_pure(node):
                erasable.add(node)
        # Not eliminate_dead_code(): it would also drop cache writes, which have no users.
        for node in sorted(erasable, reverse=True):
            if all(map(self._can_answer, node.users)):
                for question in list(node.users):
                    self._answer(question)
                self.graph.erase_node(node)
        self.graph.lint()
        self.module.recompile()
        return self.module

    def _can_answer(self, node: fx.Node) -> bool:
        """Whether the node only asks for sizes that can be had without the tensor."""
        if not asks_size(node):
            return False
        value = example_value(node)
        return all(map(self.can_compute, value if isinstance(value, tuple) else [value]))

    def _answer(self, question: fx.Node) -> None:
        value = example_value(question)
        with self.graph.inserting_before(question):
            answer = self._tracer.create_arg(self.sizes(value) if isinstance(value, tuple) else self.size(value))
        for user in list(question.users):
            user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda n: answer if n is question else n)
        self.graph.erase_node(question)


def is_made_of(size: Any, symbols: Iterable[Any]) -> bool:
    expression = size_expression(size)
    return isinstance(size, int) or (expression is not None and expression.free_symbols <= set(symbols))
