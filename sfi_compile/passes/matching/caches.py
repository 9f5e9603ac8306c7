"""Finds the cache that holds attention's K or V, and the write that extends it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from sfi_compile.kernels import DTYPES
from sfi_compile.passes.graph import Refusal
from sfi_compile.passes.graph.calls import is_foreign, op_name
from sfi_compile.passes.graph.editor import Factors
from sfi_compile.passes.graph.memory import check_unchanged, share_memory, write_count, writes_to
from sfi_compile.passes.graph.nodes import (
    argument,
    equal,
    first_input,
    is_same_view,
    numel,
    outputs_of,
    shape_of,
    skip_no_ops,
)
from sfi_compile.passes.matching.operands import Operand, View, factors_on, find_view, path_to
from sfi_compile.runtime.notices import SLIDING
from sfi_compile.torch_private.graphs import example_value, is_plain_tensor

NEVER_WRITTEN = "K or V is not a cache that this step writes, as in cross-attention"
_ASSEMBLED = (
    "K or V is assembled in this step instead of being read from a cache, as in latent attention or with a paged or "
    "quantised cache"
)


@dataclass(frozen=True)
class Appended:
    """How a cache grows by cat."""

    position: fx.Node
    outputs: tuple[int, ...]  # where the longer cache leaves the graph


@dataclass(frozen=True)
class Cache:
    view: View  # as attention reads it, but not repeated
    graph_input: fx.Node
    path: tuple[fx.Node, ...]  # from the cache to attention's operand
    factors: Factors  # that scale it on the way
    appended: Appended | None = None
    writes: tuple[fx.Node, ...] = ()  # to its memory, which other layers may share
    is_sliced: bool = False  # so its length may say which positions are written

    @property
    def is_written(self) -> bool:
        """Whether this graph writes it."""
        return self.appended is not None or bool(self.writes)


class FirstToken(Refusal):
    """A refusal because the cache is created in this graph, as in the prefill of a one-token prompt."""

    def __init__(self) -> None:
        super().__init__("it attends to no position from an earlier step")


def find_cache(operand: Operand, needed_at: fx.Node) -> Cache:
    """The cache that an operand comes from, which the rewritten graph will read at `needed_at`."""
    path = path_to(operand.node)
    if not is_plain_tensor(stored := example_value(path[0])) or stored.dtype not in DTYPES:
        raise Refusal("the cache is not a plain float16, bfloat16 or float32 tensor, as when it is quantised")
    copies = [node for node in path if not share_memory(node, path[0])]
    if any(map(write_count, copies)):
        raise Refusal("K or V is changed after it is repeated for the query heads")
    lineage = _lineage(path[0])
    if op_name(lineage[0]) in ("cat", "concat", "concatenate"):
        return _growing_cache(lineage[0], operand, path, needed_at)
    if lineage[0].op != "placeholder":
        is_fresh = op_name(lineage[0]) in ("zeros", "empty", "new_zeros", "new_empty")
        if is_fresh and _has_first_position_only(lineage[0], operand, path):
            raise FirstToken
        raise Refusal(_ASSEMBLED)

    view, first_reader = find_view(operand, path), [*copies, operand.reader][0]
    own = writes_to(path[0], "the cache", as_first_argument=True)
    if (own and not own[0] < first_reader) or any(first_reader < write < needed_at for write in own):
        raise Refusal("the cache is not written before attention reads it")
    if not all(_writes_one_position(write, view) for write in own):
        raise Refusal("the step overwrites more than one cache position, as in a full sliding window")
    if any(_skips_first_positions(node, view) for node in lineage):
        raise Refusal(SLIDING)
    is_sliced = any(op_name(node) == "narrow" or any(part.stop for part in _slices(node)) for node in (*lineage, *path))
    return Cache(view, lineage[0], tuple(path), factors_on(path), writes=tuple(own), is_sliced=is_sliced)


def may_rewrite_old_positions(caches: Sequence[Cache]) -> bool:
    """Whether the graph may write more to the caches' memory than one position for each."""
    distinct: list[Cache] = []
    for cache in caches:
        if cache.writes and not any(is_same_view(cache.view.source, each.view.source) for each in distinct):
            distinct.append(cache)
    writes = {write for cache in distinct for write in cache.writes}
    written = sum(numel(source) for write in writes for source in _written_values(write))
    room = sum(rows * heads * size for rows, heads, _, size in (cache.view.shape for cache in distinct))
    return any(map(is_foreign, writes)) or not guard_or_false(written <= room)


def _lineage(node: fx.Node) -> list[fx.Node]:
    """The nodes from the one that owns `node`'s memory, through the views of it, to `node`."""
    lineage = [node]
    while op_name(view := lineage[-1]) and isinstance(source := first_input(view), fx.Node):
        if op_name(source) in ("unbind", "chunk", "split") and share_memory(view, first_input(source)):
            lineage += [source, first_input(source)]
        elif share_memory(view, source):
            lineage.append(source)
        else:
            break
    return lineage[::-1]


def _growing_cache(cat: fx.Node, operand: Operand, path: list[fx.Node], needed_at: fx.Node) -> Cache:
    parts = argument(cat, 0, "tensors")
    if not isinstance(parts, list | tuple) or len(parts) != 2:
        raise Refusal(_ASSEMBLED)
    past, new = skip_no_ops(parts[0]), parts[1]
    dim = argument(cat, 1, "dim", cat.kwargs.get("axis", 0)) % len(shape_of(cat))
    if _lineage(past)[0].op != "placeholder":
        raise Refusal(_ASSEMBLED)
    is_append = equal(shape_of(new)[dim : dim + 1], [1]) and example_value(past).dtype == example_value(cat).dtype
    if not is_append or write_count(past) or write_count(cat):
        raise Refusal("K or V is not a cache with one position appended")
    outputs = [node for node in outputs_of(cat.graph) if share_memory(node, cat)]
    if not outputs:
        raise Refusal("the cache does not keep what this step appends, as when it is quantised")
    whole = tuple(
        index for index, node in enumerate(outputs_of(cat.graph)) if node in outputs and is_same_view(node, cat)
    )
    if not whole:
        raise Refusal(SLIDING)
    view = find_view(operand, path)
    if past.op != "placeholder" or view.source is not cat or view.axes.order[2] != dim:
        raise Refusal("K or V is only a part of a cache that grows by cat, such as a sliding window")
    check_unchanged(new, "the new position", cat, needed_at)
    return Cache(view, past, tuple(path), factors_on(path), Appended(new, whole))


def _has_first_position_only(fresh: fx.Node, operand: Operand, path: list[fx.Node]) -> bool:
    own, view = writes_to(fresh, "the cache", as_first_argument=True), find_view(operand, path)
    return bool(own) and all(_writes_one_position(write, view) for write in own)


def _writes_one_position(write: fx.Node, view: View) -> bool:
    target = first_input(write)
    value = example_value(target)
    lengths = (size for size, stride in zip(value.shape, value.stride(), strict=True) if _is_length(stride, view))
    length = next((size for size in lengths if not equal(size, 1)), 1)
    rows, heads, _, size = view.shape
    # The cache may have more rows than are in use.
    counts = (numel(target) // length, rows * heads * size)
    return any(equal(numel(source), count) for source in _written_values(write) for count in counts)


def _written_values(write: fx.Node) -> list[fx.Node]:
    return [each for each in write.all_input_nodes[1:] if shape_of(each) and example_value(each).is_floating_point()]


def _is_length(stride: Any, view: View) -> bool:
    return equal(stride, example_value(view.source).stride(view.axes.order[2]))


def _slices(node: fx.Node) -> list[slice]:
    return [entry for entry in _index(node) if isinstance(entry, slice)]


def _index(node: fx.Node) -> list[Any]:
    """What a node picks of each axis of its input, from the first on."""
    if op_name(node) != "getitem" or not (ndim := len(shape_of(node.args[0]))):
        return []
    entries = [
        entry for entry in (node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]) if entry is not None
    ]
    whole = [slice(None)] * (ndim - len(entries) + 1)
    return [part for entry in entries for part in (whole if entry is Ellipsis else [entry])]


def _skips_first_positions(node: fx.Node, view: View) -> bool:
    for axis, entry in enumerate(_index(node)):
        source = example_value(node.args[0])
        if not isinstance(entry, slice) or entry.start is None or equal(source.shape[axis], 1):
            continue
        start = example_value(entry.start) if isinstance(entry.start, fx.Node) else entry.start
        if _is_length(source.stride(axis), view) and not equal(start, 0):
            return True
    return False
