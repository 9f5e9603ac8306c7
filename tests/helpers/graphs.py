"""Runs the pass alone on small hand-written attention."""

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import sfi_compile

ROWS, HEADS, GROUP, LENGTH, SIZE = 2, 2, 3, 10, 8


def operands(query_length=1):
    """q, new k, new v, K cache, V cache, write position, mask"""
    new, cache = (ROWS, HEADS, query_length, SIZE), (ROWS, HEADS, LENGTH, SIZE)
    tensors = map(torch.randn, ((ROWS, HEADS * GROUP, query_length, SIZE), new, new, cache, cache))
    return *tensors, torch.arange(query_length) + 6, (torch.arange(LENGTH) <= 6).expand(ROWS, 1, query_length, -1)


def repeat(cache):
    rows, heads, length, size = cache.shape
    return cache[:, :, None].expand(rows, heads, GROUP, length, size).reshape(rows, heads * GROUP, length, size)


def write(keys, values, position, k, v):
    keys.index_copy_(2, position, k)
    values.index_copy_(2, position, v)


def static_attention(q, k, v, keys, values, position, mask, **keywords):
    write(keys, values, position, k, v)
    return sdpa(q, repeat(keys), repeat(values), mask, **keywords)


def run_pass(function, *inputs):
    """The graph that Dynamo traced, the pass's result, and the output of the rewritten graph."""
    seen = []

    def backend(gm, example_inputs):
        code = str(gm.graph)
        result = sfi_compile.passes.rewrite_attention(gm, sfi_compile.Config())
        assert str(gm.graph) == code, "the pass must not change the graph it is given"
        seen.extend([gm, result])
        return result.bind()

    output = torch.compile(function, backend=backend, fullgraph=True)(*inputs)
    return *seen, output


def outline(gm):
    """One line a node, without the details that vary between torch versions."""
    numbers = {}

    def show(value):
        if isinstance(value, torch.fx.Node):
            return numbers[value]
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(show, value))}]"
        return ":" if value == slice(None) else repr(value)

    lines = []
    for node in gm.graph.nodes:
        if node.op == "placeholder":
            numbers[node] = node.name.removeprefix("l_").strip("_")
        elif node.op == "output":
            lines.append(f"return {show(node.args[0])}")
        else:
            name = str(node.target) if "sfi." in str(node.target) else getattr(node.target, "__name__", node.target)
            arguments = [*map(show, node.args), *(f"{key}={show(value)}" for key, value in node.kwargs.items())]
            numbers[node] = f"t{sum(name.lstrip('t').isdigit() for name in numbers.values())}" if node.users else "_"
            lines.append(
                f"{numbers[node]} = " * bool(node.users) + f"{name.removesuffix('.default')}({', '.join(arguments)})"
            )
    return "\n".join(lines)


def spelled_out(
    before=lambda scores, mask: scores.masked_fill(~mask, -torch.inf), after=lambda weights: weights, dim=-1
):
    def step(q, k, v, keys, values, position, mask):
        write(keys, values, position, k, v)
        return after(before(q @ repeat(keys).mT, mask).softmax(dim)) @ repeat(values)

    return step
