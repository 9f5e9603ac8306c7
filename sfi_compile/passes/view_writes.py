"""Turns writes to a view of a cache into `sfi.write`. Inductor would copy the view, or the whole cache, for each."""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from sfi_compile.adapter import ops
from sfi_compile.passes.graph.calls import op_name
from sfi_compile.passes.graph.editor import Editor
from sfi_compile.passes.graph.memory import memory_of, writes_to
from sfi_compile.passes.graph.nodes import argument, first_input, is_number, shape_of
from sfi_compile.torch_private.graphs import example_value


def written_in_place(graph_module: fx.GraphModule, cache_inputs: Collection[int]) -> fx.GraphModule:
    inputs = graph_module.graph.find_nodes(op="placeholder")
    memories = [memory_of(node) for node in inputs]
    # Inputs that share memory are left to AOTAutograd, which knows how they overlap.
    caches = [inputs[index] for index in sorted(cache_inputs) if memories.count(memories[index]) == 1]
    by_cache = {cache: writes_to(cache, "the cache") for cache in caches}
    by_cache = {cache: own for cache, own in by_cache.items() if any(write.args[0] is not cache for write in own)}
    if not by_cache:
        return graph_module
    editor = Editor(graph_module)
    for cache, own in by_cache.items():
        for write in own:
            _replace(editor, write, cache)
    return editor.finish()


def _replace(editor: Editor, write: fx.Node, cache: fx.Node) -> None:
    target = example_value(first_input(write))
    geometry = (*target.shape, *target.stride(), target.storage_offset() - example_value(cache).storage_offset())
    if (call := _call_of(write)) is None or not all(map(editor.can_compute, geometry)):
        return
    method, index, source = call
    if (spelled := _spelled(index)) is None or not shape_of(source) or target.dtype != example_value(cache).dtype:
        return
    old = editor.copies[write]
    with editor.graph.inserting_before(old):
        editor.call(ops.write, cache, editor.sizes(geometry), method, *spelled, source)
    old.replace_all_uses_with(editor.copies[first_input(write)])
    editor.copies[write] = editor.copies[first_input(write)]
    editor.graph.erase_node(old)


def _call_of(write: fx.Node) -> tuple[str, tuple[Any, ...], Any] | None:
    """The method, what comes between its tensor and its source, and the source."""
    name = op_name(write)
    if name == "setitem":
        return name, write.args[1] if isinstance(write.args[1], tuple) else write.args[1:2], write.args[2]
    if name == "copy_":
        return name, (), argument(write, 1, "src")
    if name in ("index_copy_", "scatter_") and len(write.args) == 4 and not write.kwargs:
        return name, write.args[1:3], write.args[3]
    return None


def _spelled(index: tuple[Any, ...]) -> tuple[str, list[Any], list[fx.Node]] | None:
    """The index in the form that `ops.write` reads, or None if it has no such form."""
    numbers, tensors = [], []

    def letter(value: Any) -> str:
        if isinstance(example_value(value), torch.Tensor):
            tensors.append(value)
            return "t"
        if is_number(value) and not isinstance(value, bool):
            numbers.append(value)
            return "n"
        return "-" if value is None else "e" if value is Ellipsis else "?"

    parts = [(entry.start, entry.stop, entry.step) if isinstance(entry, slice) else (entry,) for entry in index]
    form = " ".join("".join(map(letter, part)) for part in parts)
    return None if "?" in form else (form, numbers, tensors)
