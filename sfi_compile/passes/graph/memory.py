"""Which nodes share memory, and how often a graph writes to it."""

import weakref
from collections import Counter, defaultdict
from typing import Any

from torch import Tensor, fx

from sfi_compile.passes.graph.calls import written_by
from sfi_compile.torch_private.graphs import example_value, is_data_attribute, is_plain_tensor, version_of

_counts: weakref.WeakKeyDictionary[fx.Graph, tuple[int, Counter[int | None]]] = weakref.WeakKeyDictionary()


def memory_of(node: Any) -> int | None:
    """The same for a tensor and its views. None for a tensor that only wraps others, and for anything else."""
    return id(value.untyped_storage()) if is_plain_tensor(value := example_value(node)) else None


def share_memory(first: Any, second: Any) -> bool:
    return (memory := memory_of(first)) is not None and memory == memory_of(second)


def writes_by_memory(graph: fx.Graph) -> defaultdict[int | None, list[fx.Node]]:
    writes: defaultdict[int | None, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        for memory in set(map(memory_of, written_by(node))):
            writes[memory].append(node)
    return writes


def write_count(node: Any) -> int:
    """How often the whole graph writes to the memory behind a node."""
    if (memory := memory_of(node)) is None:
        return version_of(node) if isinstance(example_value(node), Tensor) else 0
    size, counts = _counts.get(node.graph, (0, Counter()))
    if size != len(node.graph.nodes):
        _, counts = _counts[node.graph] = len(node.graph.nodes), _count_writes(node.graph)
    return counts[memory]


def _count_writes(graph: fx.Graph) -> Counter[int | None]:
    """Torch's own count misses some ops, such as a Triton kernel. Ours misses others, such as `inplace=True`."""
    counted: Counter[int | None] = Counter()
    for node in graph.nodes:
        if (memory := memory_of(node)) is None:
            continue
        if is_data_attribute(node):
            counted[memory] += version_of(node)
        elif node.op == "placeholder" or memory not in counted:
            counted[memory] = max(counted[memory], version_of(node))
    return counted | Counter({memory: len(writes) for memory, writes in writes_by_memory(graph).items()})
