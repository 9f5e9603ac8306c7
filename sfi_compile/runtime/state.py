"""One cache's SFI state, and the steps of the method on it."""

from collections.abc import Iterable
from dataclasses import fields, replace

import torch
from torch import Tensor

from sfi_compile import kernels
from sfi_compile.config import Config
from sfi_compile.kernels.buffers import (
    Attention,
    BoundaryTable,
    Evidence,
    Heads,
    Partials,
    Policy,
    Ranking,
    Rows,
    Shape,
    capacity_for,
)
from sfi_compile.runtime.handles import handle_for
from sfi_compile.runtime.second_stream import SecondStream
from sfi_compile.runtime.selection import select_anew
from sfi_compile.runtime.watch import RestartWatch
from sfi_compile.selectors import NAMED_SELECTORS, LookaheadSelector, Selector
from sfi_compile.torch_private.tensors import times_written

# How many layers the Selector may lag behind before attention has to wait for its scratch.
_EVIDENCE_SLOTS = 3


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def forbid_allocation_during_capture(device: torch.device) -> None:
    if is_capturing(device):
        raise RuntimeError(
            "SFI cannot allocate a cache's state while a CUDA graph is being captured. "
            "Run one decode step on this cache before the capture, as a warm-up."
        )


class Buffers:
    """All device memory of one state."""

    def __init__(self, shape: Shape, config: Config, selector: Selector, packs: bool) -> None:
        policy = Policy.of(config)
        selects = config.max_interval > 1
        # First-layer keys depend only on token and position, so they cannot vouch for a copy of the cache.
        packed = selects and packs and shape.layers > 1
        slots = min(shape.layers, _EVIDENCE_SLOTS) if selects else 0
        self.shape = shape
        self.rows = Rows.allocate(shape)
        self.heads = Heads.allocate(shape, policy, packed)
        self.layers = [self.heads.layer(index) for index in range(shape.layers)]
        self.partials = Partials.allocate(shape)
        extras = (not isinstance(selector, LookaheadSelector), policy.far_limit is not None)
        self.evidence = [Evidence.allocate(shape, *extras) for _ in range(slots)]
        self.ranking = Ranking.allocate(shape, policy) if selects else None

    def size_in_bytes(self) -> int:
        parts = filter(None, (self.rows, self.heads, self.partials, self.ranking, *self.evidence))
        tensors = [tensor for part in parts for tensor in vars(part).values() if tensor is not None]
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors)

    def continue_from(self, earlier: "Buffers") -> None:
        for source, target in ((earlier.rows, self.rows), (earlier.heads, self.heads)):
            for field in fields(source):
                old, new = getattr(source, field.name), getattr(target, field.name)
                if new is not None:
                    new[tuple(slice(size) for size in old.shape)] = old


class CacheState:
    """Serves the layers of one graph that share a mask and a shape. Each op in ops.py is a method here."""

    buffers: Buffers

    def __init__(self, config: Config, layers: int, boundaries: BoundaryTable | None, counters: Tensor) -> None:
        self.device = counters.device
        self.second_stream = SecondStream(self.device)
        self.fits_budget = False  # a caller's promise that no row is longer than the budget, though the cache is
        # What the caller of a graph supplies for a step, where the graph does not hold it.
        self.grown: list[tuple[Tensor, Tensor]] = []  # each layer's K and V, their last position still to be written
        self._fed: Tensor | None = None
        self.watch = RestartWatch()
        self._layers = layers
        self._boundaries = boundaries
        self._counters = counters
        self.restart_with(config, kernels.kernels_for(self.device))
        self.handle = handle_for(self)

    def restart_with(self, config: Config, kernel_set: kernels.Kernels) -> None:
        """Forget all selections. Lets `sfi bench` and `sfi eval` compare kernels and options in one compiled graph."""
        self.config, self.kernels = config, kernel_set
        self._policy = Policy.of(config)
        self._selector = NAMED_SELECTORS[config.selector] if isinstance(config.selector, str) else config.selector
        self._selects = config.max_interval > 1
        self._packs = config.layout == "packed"
        self._cache_marks: list[tuple[int, int | None]] | None = None  # as the last step left K and V
        self._captured: set[Buffers] = set()  # a CUDA graph may point into these, so they outlive their use here
        vars(self).pop("buffers", None)

    @property
    def has_trigger(self) -> bool:
        return self._boundaries is not None

    def feed(self, token_ids: Tensor | None) -> None:
        """For a graph that holds no token ids. They are copied, since a CUDA graph reads them at one address."""
        if token_ids is not None and (self._fed is None or len(self._fed) != len(token_ids)):
            forbid_allocation_during_capture(self.device)
            with torch.inference_mode(False):
                self._fed = torch.empty(len(token_ids), dtype=torch.int64, device=self.device)
        if self._fed is not None:
            self._fed.fill_(-1) if token_ids is None else self._fed.copy_(token_ids.flatten())

    def check_copies(self, cache: Iterable[Tensor], only_appends: bool) -> None:
        """Before a step: go on indexed, with the same selections, if packed copies of `cache` could be stale."""
        if not self._packs:
            return
        marks = _marks(cache)
        is_watched = only_appends and all(count is not None for _, count in marks)
        if is_watched and (self._cache_marks in (None, marks) or is_capturing(self.device)):
            return
        self._packs = False
        if hasattr(self, "buffers"):
            self._allocate(self.buffers.shape, self.buffers)

    def note_cache(self, cache: Iterable[Tensor]) -> None:
        """After a step."""
        if self._packs:
            self._cache_marks = _marks(cache)

    def trigger(
        self,
        query: Tensor,
        keys: Tensor | None,
        mask: Tensor | None,
        token_ids: Tensor | None,
        deepest_keys: Tensor | None,
        value_size: int | None = None,
    ) -> None:
        if keys is None or deepest_keys is None:
            keys = deepest_keys = self.grown[-1][0]
        if token_ids is None and self._fed is not None and len(self._fed) == len(keys):
            token_ids = self._fed
        self._make_room(query, keys, value_size or keys.shape[3])
        if is_capturing(keys.device):
            self._captured.add(self.buffers)
        self.kernels.open_step(
            _mask_by_row(_mask_by_head(mask, keys)),
            keys.shape[2],
            deepest_keys,
            None if token_ids is None else token_ids.flatten(),
            None if self.config.trigger == "interval" else self._boundaries,
            self.buffers.rows,
            self.buffers.heads,
            self._policy,
            self._counters,
        )

    def append(self, layer: int, new_keys: Tensor, new_values: Tensor) -> None:
        for grown, new in zip(self.grown[layer], (new_keys, new_values), strict=True):
            grown[:, :, -1:] = new

    def attend(
        self,
        layer: int,
        query: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        bias: Tensor | None,
        scale: float | None,
        cap: float | None = None,
        sink_logits: Tensor | None = None,
        upcoming: Tensor | None = None,
    ) -> Tensor:
        keys, values = self.grown[layer] if keys is None or values is None else (keys, values)
        buffers, heads, slot = self.buffers, self.buffers.layers[layer], layer % _EVIDENCE_SLOTS
        self.second_stream.reclaim(slot)
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        sinks = None if sink_logits is None else sink_logits.expand(*query.shape[:3], 1)[:, :, 0, 0]
        bias = _mask_by_head(bias, keys)
        attention = Attention(query, keys, values, bias, scale, cap, sinks, self._all_fits(keys), upcoming)
        output = query.new_empty(*query.shape[:3], values.shape[3])
        evidence = buffers.evidence[slot] if self._selects else None
        self.kernels.attend(attention, output, buffers.rows, heads, buffers.partials, evidence, self._policy)
        return output

    def select(self, layer: int, keys: Tensor | None, values: Tensor | None) -> None:
        keys, values = self.grown[layer] if keys is None or values is None else (keys, values)
        # While all is kept there is nothing to choose, but the far guard weighs it, and a user's selector may watch it.
        is_idle = self._all_fits(keys) and self._policy.far_limit is None and not callable(self._selector)
        if not self._selects or is_idle:
            return
        slot = layer % _EVIDENCE_SLOTS
        evidence, heads = self.buffers.evidence[slot], self.buffers.layers[layer]
        assert self.buffers.ranking is not None
        shared = (self.buffers.rows, heads, self.buffers.ranking, self._policy)
        with self.second_stream.fork(slot):
            if self._policy.drift_limit is not None:
                self.kernels.note_misses(evidence, *shared)
            select_anew(self.kernels, self._selector, evidence, *shared)
            if heads.packed_keys is not None:
                self.kernels.pack(keys, values, heads, self._policy)

    def join(self, deepest_keys: Tensor | None) -> None:
        deepest_keys = self.grown[-1][0] if deepest_keys is None else deepest_keys
        self.second_stream.join()
        self.kernels.close_step(deepest_keys, self.buffers.rows, self.buffers.heads, self._policy, self._counters)

    def _all_fits(self, keys: Tensor) -> bool:
        return self.fits_budget or keys.shape[2] <= self._policy.budget

    def _make_room(self, query: Tensor, keys: Tensor, value_size: int) -> None:
        rows, heads, length, head_size = keys.shape
        group = query.shape[1] // heads
        sizes = (self._layers, rows, heads, group, head_size, value_size, capacity_for(length))
        shape = Shape(*sizes, keys.dtype, keys.device)
        old: Buffers | None = getattr(self, "buffers", None)
        same_but_for_length = old is not None and replace(old.shape, capacity=shape.capacity) == shape
        if old is not None and same_but_for_length and old.shape.capacity >= length:
            return
        self._allocate(shape, old if same_but_for_length else None)

    def _allocate(self, shape: Shape, old: Buffers | None) -> None:
        forbid_allocation_during_capture(self.device)
        # Tensors made in inference mode could not be updated outside it.
        with torch.inference_mode(False):
            buffers = Buffers(shape, self.config, self._selector, self._packs)
        if old is not None:
            buffers.continue_from(old)
        self.buffers = buffers


def _marks(cache: Iterable[Tensor]) -> list[tuple[int, int | None]]:
    return [(tensor.data_ptr(), times_written(tensor)) for tensor in cache]


def _mask_by_head(mask: Tensor | None, keys: Tensor) -> Tensor | None:
    """[B, H * G, T], or [B, 1, T] if all heads share it."""
    if mask is None:
        return None
    mask = mask.expand(keys.shape[0], mask.shape[-3] if mask.dim() > 2 else 1, 1, keys.shape[2])[:, :, 0]
    return mask if mask.stride(1) else mask[:, :1]


def _mask_by_row(mask: Tensor | None) -> Tensor | None:
    """A position is valid if any head may see it."""
    if mask is None:
        return None
    return mask[:, 0] if mask.shape[1] == 1 else mask.amax(1)
