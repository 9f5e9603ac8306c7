"""The loop's KV cache. It holds no padding: each row fills it from position 0."""

import copy
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sfi_compile.decode.layout import PAGE, Layout
from sfi_compile.decode.rows import Row
from sfi_compile.kernels import why_no_fp8
from sfi_compile.kernels.step import round_up
from sfi_compile.models.anatomy import Store
from sfi_compile.models.decoder import Decoder
from sfi_compile.models.recurrent import states_in
from sfi_compile.runtime.room import check_memory

FP8 = torch.float8_e4m3fn
RING_ROOM = 16  # positions beyond its window, for a draft
Kept = list[tuple[int, int]]  # for each new row: an old row, and how many of its first positions


class Cache:
    """Opaque to users, who only copy it, save it, or hand it back to `generate`."""

    def __init__(self, decoder: Decoder, scales: list[Tensor] | None = None) -> None:
        """With `scales`, [2, H] for each store, those that have no window hold FP8 codes."""
        self.stores, self.device, self.scales = decoder.anatomy.stores, decoder.device, scales
        if scales and (unfit := why_no_fp8(self.device)):
            raise ValueError(f"Cannot use an FP8 cache: {unfit}.")
        self.rows: list[Row] = []
        self.layout = Layout.side_by_side(0, 0)
        self._state_forms = _state_forms(decoder)
        # A store with no window is in `pools`, by the layout. The others have rings [rows, H, size, D] in `local`,
        # where position p is at p % size. After them come the recurrent states.
        self.pools = [
            self._allocate(self.layout.shape(each.heads, size), FP8 if scales else each.dtype)
            for each, size in self._parts(False)
        ]
        self.local = self._new_local(0, 0)
        self._embedding, self._dtype = weakref.ref(decoder.embedding), decoder.embedding.dtype
        self._lock, self._is_in_use = threading.RLock(), False

    def __copy__(self) -> "Cache":
        """A fork, which shares nothing that either would write."""
        fork = object.__new__(Cache)
        with self._lock, torch.inference_mode(False):
            vars(fork).update(vars(self), rows=list(self.rows))
            fork.pools, fork.local = ([each.clone() for each in tensors] for tensors in (self.pools, self.local))
        fork._lock, fork._is_in_use = threading.RLock(), False
        return fork

    def __deepcopy__(self, memo: dict[int, Any]) -> "Cache":
        return copy.copy(self)

    @property
    def nbytes(self) -> int:
        saved = {id(each): each for row in self.rows for checkpoint in row.checkpoints for each in checkpoint.tensors}
        return sum(each.nbytes for each in (*self.pools, *self.local, *saved.values()))

    @property
    def has_media(self) -> bool:
        return any(row.media_end for row in self.rows)

    @property
    def states(self) -> list[Tensor]:
        """Of the recurrent layers, [rows, ...]."""
        return self.local[len(self.local) - len(self._state_forms) :]

    def scales_of(self, store: int) -> Tensor | None:
        return self.scales[store] if self.scales and not self.stores[store].window else None

    def keys_and_values(self) -> list[tuple[Tensor, Tensor]]:
        """By store."""
        pools, rings, pairs = iter(self.pools), iter(self.local), []
        for store in self.stores:
            keys = next(source := rings if store.window else pools)
            pairs.append((keys, keys[..., : store.value_size] if store.is_latent else next(source)))
        return pairs

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """For one call, while other threads wait. If it fails, the room that it made is given back."""
        with self._lock:
            if self._is_in_use:
                raise ValueError("The cache is in use by a call that has not returned. Pass copy.copy(cache).")
            self._is_in_use, pages = True, self.layout.pages
            try:
                yield
            except BaseException:
                if 0 < pages < self.layout.pages:
                    kept = [(number, len(row.marks)) for number, row in enumerate(self.rows)]
                    self._move(self.layout.successor(kept, [count + 1 for _, count in kept]), kept)
                raise
            finally:
                self._is_in_use = False

    def check_fits(self, decoder: Decoder) -> None:
        moved = decoder.embedding.dtype != self._dtype or self.device != decoder.device
        if self._embedding() is decoder.embedding and not moved:
            if (ours := self.stores[0].dtype) != (theirs := decoder.anatomy.stores[0].dtype):
                raise ValueError(
                    f"The cache holds {ours}, but the model now gives {theirs}. "
                    "Use a cache under the torch.autocast setting that it was begun with."
                )
            if (self.stores, self._state_forms) == (decoder.anatomy.stores, _state_forms(decoder)):
                return
        raise ValueError("The cache belongs to another model, or the model has changed its layers, dtype or device.")

    def check_room(self, rows: int, longest: int) -> None:
        """Before anything is fed. Rows may share all but a page each."""
        self._check_memory(rows, longest, longest + (rows - 1) * PAGE)

    def arrange(self, kept: Kept, needs: list[int]) -> None:
        """Replaces the rows. Each new one is resumed from what it keeps, and gets room for as many as it `needs`."""
        layout = self.layout.successor(kept, needs)
        self._check_memory(len(needs), layout.capacity, layout.pages * PAGE)
        is_in_place = len(kept) == len(self.rows) and all(
            old == new or not count for new, (old, count) in enumerate(kept)
        )
        if is_in_place and not (layout.is_paged or self.layout.is_paged) and layout.capacity <= self.layout.capacity:
            layout = self.layout
        has_rings = [each.shape for each in self.local] == [
            form[0] for form in self._local_forms(len(kept), layout.capacity)
        ]
        old_local = self.local
        local = old_local if is_in_place and has_rings else self._new_local(len(kept), layout.capacity)
        if layout is not self.layout:
            self._move(layout, kept)
        rows = [self.rows[old].cut_to(count) if count else Row() for old, count in kept]
        # In case what follows is interrupted.
        self.rows, self.local = [replace(row, rewinds=not local, is_live=False) for row in rows], local
        for number, ((old, count), row) in enumerate(zip(kept, rows, strict=True)):
            if not count:
                for state in self.states:
                    state[number].zero_()
            elif not (row.rewinds or row.is_live):
                _restore(row.checkpoints[-1].tensors, local, number)
            elif local is not old_local:
                _restore(tuple(each[old] for each in old_local), local, number)
            rewinds = not self._state_forms and all(needs[number] <= each.window for each in self.stores if each.window)
            self.rows[number] = replace(row, rewinds=rewinds, is_live=True)

    def take_checkpoints(self, sources: list[Any]) -> None:
        """For each row that lacks one at its end. Rows whose `sources` are equal are alike, and share it."""
        taken: dict[Any, tuple[Tensor, ...]] = {}
        for number, (row, source) in enumerate(zip(self.rows, sources, strict=True)):
            if row.is_live and row.lacks_checkpoint_at(len(row.marks)):
                if source not in taken:
                    taken[source] = tuple(each[number].clone() for each in self.local)
                self.rows[number] = row.with_checkpoint(taken[source])

    def _new_local(self, rows: int, capacity: int) -> list[Tensor]:
        return [self._allocate(shape, dtype) for shape, dtype in self._local_forms(rows, capacity)]

    def _local_forms(self, rows: int, capacity: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """A ring has room for a window and a draft."""
        sizes = [(each, min(capacity, round_up(each.window + RING_ROOM, 16)), size) for each, size in self._parts(True)]
        rings = [((rows, each.heads, length, size), each.dtype) for each, length, size in sizes]
        return [*rings, *(((rows, *shape), dtype) for shape, dtype in self._state_forms)]

    def _parts(self, has_window: bool) -> list[tuple[Any, int]]:
        """The store and the size of each of their tensors."""
        return [(each, size) for each in self.stores if bool(each.window) == has_window for size in _sizes(each)]

    def _move(self, layout: Layout, kept: Kept) -> None:
        """One tensor at a time, so that it never needs the memory of two caches. If that fails, they move back."""
        before, (sources, targets), moved = self.layout, self.layout.moved_pages(layout, kept), 0

        def move(index: int, new: Layout, copy_pages: Callable[[Tensor, Tensor], Tensor]) -> None:
            old = self.pools[index]
            self.pools[index] = copy_pages(old, self._allocate(new.shape(old.shape[1], old.shape[3]), old.dtype))

        forth, back = before.copier(sources, layout, targets), layout.copier(targets, before, sources)
        try:
            for moved in range(len(self.pools)):
                move(moved, layout, forth)
        except BaseException:
            if moved:
                counts = [max((count for old, count in kept if old == row), default=0) for row in range(len(self.rows))]
                self.rows = [row.cut_to(count) for row, count in zip(self.rows, counts, strict=True)]
            for index in range(moved):
                move(index, before, back)
            raise
        self.layout = layout

    def _check_memory(self, rows: int, capacity: int, positions: int) -> None:
        pooled = positions * sum(each.shape[1] * each.shape[3] * each.itemsize for each in self.pools)
        local = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._local_forms(rows, capacity))
        what = f"A cache of {rows} × {capacity:,} positions, for the prompt and max_new_tokens,"
        check_memory(what, pooled + local + 16 * rows * capacity, self.device)  # and the ids

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)


def _sizes(store: Store) -> tuple[int, ...]:
    return (store.key_size,) if store.is_latent else (store.key_size, store.value_size)


def _state_forms(decoder: Decoder) -> list[tuple[tuple[int, ...], torch.dtype]]:
    return [(tuple(each.shape[1:]), each.dtype) for each in states_in(decoder.anatomy.cache_layers).values()]


def _restore(saved: tuple[Tensor, ...], local: list[Tensor], row: int) -> None:
    """A ring may be of another size, but then neither has come round."""
    for source, target in zip(saved, local, strict=True):
        common = tuple(slice(min(sizes)) for sizes in zip(source.shape, target.shape[1:], strict=True))
        target[row][common] = source[common]


def own_cache(cache: Any) -> Cache:
    if not isinstance(cache, Cache):
        raise ValueError(
            f"cache must be one that sfi_compile.generate returned with return_dict_in_generate=True, "
            f"not a {type(cache).__name__}."
        )
    return cache
