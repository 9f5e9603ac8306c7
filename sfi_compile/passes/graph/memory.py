"""Which nodes share memory, and which of them write to it."""

import weakref
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from torch import Tensor, fx

from sfi_compile.passes.graph import Refusal
from sfi_compile.passes.graph.calls import written_by
from sfi_compile.torch_private.graphs import example_value, is_data_attribute, is_plain_tensor, version_of


class _Writes(NamedTuple):
    """A graph's writes, by the memory that they change."""

    graph_size: int  # when they were found
    places: defaultdict[int | None, list[int]]  # in the graph, which its nodes would keep alive
    counts: Counter[int | None]  # also of those that could not be found


_writes: weakref.WeakKeyDictionary[fx.Graph, _Writes] = weakref.WeakKeyDictionary()


def memory_of(node: Any) -> int | None:
    """A number that a tensor shares with its views. A tensor that only wraps others has none, nor has anything else."""
    return id(value.untyped_storage()) if is_plain_tensor(value := example_value(node)) else None


def share_memory(first: Any, second: Any) -> bool:
    return (memory := memory_of(first)) is not None and memory == memory_of(second)


def write_count(node: Any) -> int:
    """How often the whole graph writes to the memory behind a node."""
    if (memory := memory_of(node)) is None:
        return version_of(node) if isinstance(example_value(node), Tensor) else 0
    return _writes_in(node.graph).counts[memory]


def writes_to(node: fx.Node, what: str, as_first_argument: bool = False) -> list[fx.Node]:
    """All writes to a node's memory, in order. `what` names the node, in case some write cannot be followed."""
    if not (count := write_count(node)):
        return []
    nodes = list(node.graph.nodes)
    found = [nodes[place] for place in _writes_in(node.graph).places[memory_of(node)]]
    if len(found) < count or (as_first_argument and any(written_by(each) != list(each.args[:1]) for each in found)):
        raise Refusal(f"{what} is changed in place in a way that SFI cannot follow")
    return found


def check_unchanged(node: fx.Node, what: str, read_at: fx.Node, needed_at: fx.Node) -> None:
    """Refuses a write between `read_at`, where the original reads the node, and where the rewritten graph will."""
    if read_at is not needed_at and any(read_at < write < needed_at for write in writes_to(node, what)):
        raise Refusal(f"{what} is changed in place in the middle of attention")


def _writes_in(graph: fx.Graph) -> _Writes:
    if graph in _writes and _writes[graph].graph_size == len(graph.nodes):
        return _writes[graph]
    places: defaultdict[int | None, list[int]] = defaultdict(list)
    counted: Counter[int | None] = Counter()
    for place, node in enumerate(graph.nodes):
        for memory in set(map(memory_of, written_by(node))):
            places[memory].append(place)
        if (memory := memory_of(node)) is None:
            continue
        if is_data_attribute(node):
            counted[memory] += version_of(node)
        elif node.op == "placeholder" or memory not in counted:
            counted[memory] = max(counted[memory], version_of(node))
    # Torch's own count misses some ops, such as a Triton kernel. Ours misses others, such as `inplace=True`.
    counted |= Counter({memory: len(each) for memory, each in places.items()})
    _writes[graph] = _Writes(len(graph.nodes), places, counted)
    return _writes[graph]
