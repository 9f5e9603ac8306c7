"""Serves a rewritten graph's ops for one cache: fills each step's batch from the mask, and resizes the state to fit.

A state lives exactly as long as its *home*: the memory of the K cache that it describes. Where a graph is handed
another K at each step, the home is the object that holds the cache.
"""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sfi_compile.adapter.restarts import RestartDetector
from sfi_compile.config import Config
from sfi_compile.kernels import kernels_for
from sfi_compile.kernels.attention import Attention, scale_for
from sfi_compile.kernels.common.step import Batch, Shape, capacity_for
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.masks import PROBES, Trail
from sfi_compile.kernels.sampled import empty_sketch
from sfi_compile.kernels.slow_fast import BoundaryTable
from sfi_compile.runtime.methods import Method, tensors_in
from sfi_compile.runtime.ops import new_handle
from sfi_compile.runtime.state import needs_sketch, new_state
from sfi_compile.torch_private.tensors import times_written

_states = WeakIdKeyDictionary()  # owner → offset → purpose → state


def states_of(home: Any) -> dict[Hashable, "CacheState"]:
    """The table of a home's states, by their purposes."""
    owner, offset = (home.untyped_storage(), int(home.storage_offset())) if isinstance(home, Tensor) else (home, 0)
    return _states.setdefault(owner, {}).setdefault(offset, {})


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def forbid_allocation_during_capture(device: torch.device) -> None:
    if is_capturing(device):
        raise RuntimeError(
            "SFI cannot allocate a cache's state while a CUDA graph is being captured. "
            "Run one decode step on this cache before the capture, as a warm-up."
        )


class Buffers:
    """All device memory for one size of cache."""

    def __init__(self, state: Method, earlier: "Buffers | None") -> None:
        self.state, shape = state, state.shape
        slots = torch.arange(shape.slots, dtype=torch.int32, device=shape.device)
        lengths, is_new, firsts, ends, closed, restarts = (torch.zeros_like(slots) for _ in range(6))
        positions = slots.new_zeros(shape.slots, shape.capacity)
        # A new row reads everything, since one that is new at every step would sketch in vain.
        self.batch = Batch(
            slots, lengths, None, is_new, is_new, firsts=firsts, positions=positions, width=shape.capacity
        )
        probes = slots.new_zeros(shape.slots, shape.heads, PROBES, shape.head_size, dtype=shape.dtype)
        self.trail = Trail(ends, closed, restarts, probes)
        layers = shape.layers * needs_sketch(state.config, shape.capacity)
        self.sketches = [empty_sketch(probes, shape.capacity, is_checked=True) for _ in range(layers)]
        sketched = tensors_in(*((*sketch.tensors, sketch.hashes, sketch.balance) for sketch in self.sketches))
        self._lasting: list[Tensor] = [*tensors_in(self.batch, self.trail), *state.lasting, *sketched]
        # Packed copies or sketches come last. The first may have been given up, and the second may be new.
        for old, new in zip(earlier._lasting if earlier else (), self._lasting, strict=False):
            new[tuple(map(slice, old.shape))] = old


class CacheState:
    """One cache's state, for the layers of one graph that share a mask and a shape."""

    buffers: Buffers

    def __init__(self, config: Config, layers: int, boundaries: BoundaryTable | None, counters: Tensor) -> None:
        self.device, self.restart_detector, self.handle = counters.device, RestartDetector(), new_handle(self)
        # What the caller of a graph supplies for a step, where the graph does not hold it.
        self.grown: list[KVView] = []  # each layer's, with its last position still to be written
        self._fed: Tensor | None = None
        self._layers, self._boundaries, self._counters = layers, boundaries, counters
        self.config, self.kernels = config, kernels_for(self.device)
        # First-layer keys depend only on token and position, so they cannot vouch for a copy of the cache.
        self._packs = config.layout == "packed" and self._layers > 1
        self._write_counts: list[tuple[int, int | None]] | None = None  # as the last step left K and V
        self._captured: set[Buffers] = set()  # a CUDA graph may point into these, so they outlive their use here

    @property
    def has_trigger(self) -> bool:
        return self._boundaries is not None

    def feed(self, token_ids: Tensor | None) -> None:
        """Copies the token ids for a graph that holds none, since a CUDA graph reads them at one address."""
        if token_ids is not None and (self._fed is None or len(self._fed) != len(token_ids)):
            forbid_allocation_during_capture(self.device)
            with torch.inference_mode(False):
                self._fed = torch.empty(len(token_ids), dtype=torch.int64, device=self.device)
        if self._fed is not None:
            self._fed.fill_(-1) if token_ids is None else self._fed.copy_(token_ids.flatten())

    def check_copies(self, cache: Iterable[Tensor], only_appends: bool) -> None:
        """Has the next step sketch anew, or go on indexed and not packed, if copies of `cache` could be stale.

        Not every write is counted, so the step also checks the sketch against some of its keys.
        """
        if not self._has_copies:
            return
        counts = _write_counts_of(cache)
        is_unchanged = only_appends and (self._write_counts in (None, counts) or is_capturing(self.device))
        if not self._packs:
            if not is_unchanged:
                self.buffers.state.forget_sketch()
        elif not is_unchanged or any(count is None for _, count in counts):
            self._packs = False
            if hasattr(self, "buffers"):
                self._allocate(self.buffers.state.shape, self.buffers)

    def note_cache(self, cache: Iterable[Tensor]) -> None:
        """Notes the cache as a step left it."""
        self._write_counts = _write_counts_of(cache) if self._has_copies else None

    @property
    def _has_copies(self) -> bool:
        return self._packs or (hasattr(self, "buffers") and bool(self.buffers.sketches))

    def trigger(
        self, query: Tensor, mask: Tensor | None, token_ids: Tensor | None, deepest_keys: Tensor | None, value_size: int
    ) -> None:
        keys = self.grown[-1].keys if deepest_keys is None else deepest_keys
        if token_ids is None and self._fed is not None and len(self._fed) == len(keys):
            token_ids = self._fed
        self._make_room(query, keys, value_size)
        if is_capturing(self.device):
            self._captured.add(self.buffers)
        state, batch = self.buffers.state, self.buffers.batch
        if (mask := _mask_by_head(mask, keys)) is not None:  # a position is valid if any head may see it
            mask = mask[:, 0] if mask.shape[1] == 1 else mask.amax(1)
        state.kernels.read_mask(mask, KVView(keys, keys), batch, self.buffers.trail)
        state.fits_budget = keys.shape[2] <= state.budget.most_read_whole
        state.open(batch._replace(tokens=None if token_ids is None else token_ids.flatten()))

    def attend(
        self,
        layer: int,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float | None = None,
        bias: Tensor | None = None,
        cap: float | None = None,
        sink_logits: Tensor | None = None,
        upcoming: Tensor | None = None,
    ) -> Tensor:
        view = self.grown[layer] if self.grown else KVView(keys, values)
        if self.grown:
            view.keys[:, :, -1:], view.values[:, :, -1:] = keys, values
        view = replace(view, sketch=self.buffers.sketches[layer] if self.buffers.sketches else None)
        sinks = None if sink_logits is None else sink_logits.expand(*query.shape[:3], 1)[:, :, 0, 0]
        scale = scale_for(query, scale)
        bias = _mask_by_head(bias, view.keys)
        attention = Attention(query, view, scale, bias=bias, cap=cap, sink_logits=sinks, upcoming=upcoming)
        return self.buffers.state.attend(layer, attention)

    def join(self, keys: list[Tensor], values: list[Tensor]) -> None:
        buffers, deepest_keys = self.buffers, keys[-1] if keys else self.grown[-1].keys
        buffers.state.close()
        buffers.state.kernels.save_probes(KVView(deepest_keys, deepest_keys), buffers.batch, buffers.trail)

    def settle(self) -> None:
        """Ends the work of a graph that may have stopped half way."""
        if hasattr(self, "buffers"):
            self.buffers.state.settle()

    def _make_room(self, query: Tensor, keys: Tensor, value_size: int) -> None:
        rows, heads, length, head_size = keys.shape
        sizes = (self._layers, rows, heads, query.shape[1] // heads, head_size, value_size)
        capacity = capacity_for(length)
        shape = Shape(*sizes, capacity=capacity, scratch=rows * capacity, dtype=keys.dtype, device=keys.device)
        old = self.buffers.state.shape if hasattr(self, "buffers") else None
        if old is None or replace(old, capacity=capacity, scratch=shape.scratch) != shape:
            self._allocate(shape, None)
        elif old.capacity < length:
            self._allocate(shape, self.buffers)

    def _allocate(self, shape: Shape, earlier: Buffers | None) -> None:
        forbid_allocation_during_capture(self.device)
        config = replace(self.config, layout="indexed") if self.config.layout and not self._packs else self.config
        # Tensors made in inference mode could not be updated outside it.
        with torch.inference_mode(False):
            state = new_state(config, shape, self._counters, self._boundaries, self.kernels)
            self.buffers = Buffers(state, earlier)


def _write_counts_of(cache: Iterable[Tensor]) -> list[tuple[int, int | None]]:
    return [(tensor.data_ptr(), times_written(tensor)) for tensor in cache]


def _mask_by_head(mask: Tensor | None, keys: Tensor) -> Tensor | None:
    """The mask as [B, H * G, T], or [B, 1, T] if all heads share it."""
    if mask is None:
        return None
    mask = mask.expand(keys.shape[0], mask.shape[-3] if mask.dim() > 2 else 1, 1, keys.shape[2])[:, :, 0]
    return mask if mask.stride(1) else mask[:, :1]
