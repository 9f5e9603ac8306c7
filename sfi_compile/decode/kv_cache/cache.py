"""The loop's KV cache. It holds no padding: each row fills it from position 0."""

import copy
import math
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sfi_compile.config import MODEL_DTYPE
from sfi_compile.decode.kv_cache.balances import balances_of
from sfi_compile.decode.kv_cache.forms import Coding, Form, pool_parts, row_forms, sizes_of, state_forms
from sfi_compile.decode.kv_cache.page_table import PAGE, Copier, Kept, PageTable
from sfi_compile.decode.kv_cache.rows import Row
from sfi_compile.decode.kv_cache.sketches import moved_sketches, new_sketch, unsketched_blocks
from sfi_compile.kernels import kernels_for
from sfi_compile.kernels.common.step import Batch
from sfi_compile.kernels.common.view import KVView, Sketch
from sfi_compile.kernels.low_bit import coded_view
from sfi_compile.models.decoder import Decoder
from sfi_compile.models.hf_generate.own_cache import OwnCache
from sfi_compile.models.probe.spec import Store
from sfi_compile.runtime.ops import without_autocast
from sfi_compile.runtime.room import check_memory
from sfi_compile.torch_private.modules import calling_frames


class _Pool(NamedTuple):
    tensor: Tensor
    page_table: PageTable  # the cache's, unless a move has not finished


class _Retreat(NamedTuple):
    """The way back from a move that has not finished."""

    copy_back: Copier
    rows: list[Row]  # cut to what the move keeps


class Cache(OwnCache):
    """K and V, their sketch, and what each row holds. Users only copy it, save it, or hand it back to `generate`.

    Only its own methods change its rows and replace its tensors. An interrupt may come between any two statements. So
    a row never claims more than its tensors hold, and what must change together does so in one `update`.
    """

    def __init__(self, decoder: Decoder, coding: Coding | None = None) -> None:
        self.stores, self.device, self.coding = decoder.spec.stores, decoder.device, coding
        self._rows: list[Row] = []
        self._sketches: dict[int, Sketch] = {}  # by store. They can be made again, so a failed move drops them.
        self.origin: object = None  # of all that the rows hold, if the cache is kept
        self.page_table = empty = PageTable.side_by_side(0, 0)
        self._state_forms = state_forms(decoder)
        # A store with no window is in `pools`, by the page table. `local` has the other stores' rings, the edges of
        # those that are codes, and the recurrent states.
        self._pools = [
            _Pool(self._allocate(empty.shape(store.heads, size), dtype), empty)
            for store, parts in zip(self.stores, pool_parts(self.stores, coding), strict=True)
            for size, dtype in parts
        ]
        self.local = self._new_local(0, 0)
        self._retreat: _Retreat | None = None
        self._model, self._dtype = [*map(weakref.ref, _identity_of(decoder))], decoder.embedding.dtype
        self._lock = threading.RLock()

    def __copy__(self) -> "Cache":
        """A fork, which shares nothing that either would write."""
        fork = object.__new__(Cache)
        with self._lock, torch.inference_mode(False):
            self._recover()
            vars(fork).update(vars(self), _lock=threading.RLock())
            pools, local = ([each.clone() for each in tensors] for tensors in (self.pools, self.local))
            fork.hold(pools, self.page_table, list(self._rows), local)
            fork._sketches = copy.deepcopy(self._sketches)
        return fork

    def __deepcopy__(self, memo: dict[int, Any]) -> "Cache":
        return copy.copy(self)

    @property
    def dtype(self) -> str:
        """Its `cache_dtype`."""
        return self.coding.dtype if self.coding else MODEL_DTYPE

    @property
    def coded_stores(self) -> Collection[int]:
        return self.coding.balances if self.coding else ()

    @property
    def nbytes(self) -> int:
        saved = {id(each): each for row in self._rows for checkpoint in row.checkpoints for each in checkpoint.tensors}
        return sum(each.nbytes for each in (*self.pools, *self.local, *saved.values())) + self.sketch_bytes

    @property
    def sketch_bytes(self) -> int:
        return sum(each.nbytes for sketch in self._sketches.values() for each in sketch.tensors)

    @property
    def rows(self) -> Sequence[Row]:
        return self._rows

    @property
    def pools(self) -> list[Tensor]:
        return [each.tensor for each in self._pools]

    @property
    def ring_stores(self) -> list[Store]:
        """The store of each ring in `local`."""
        return [each for each in self.stores if each.window for _ in sizes_of(each)]

    @property
    def has_media(self) -> bool:
        return any(row.media_end for row in self._rows)

    @property
    def states(self) -> list[Tensor]:
        """The recurrent layers' states, [rows, ...]."""
        return self.local[len(self.local) - len(self._state_forms) :]

    def views(self, rows: slice = slice(None)) -> list[KVView]:
        """Each store's view, with no page table. In a low-bit one, side by side, the blocks are those `rows`."""
        pools, rings, edges = iter(self.pools), iter(self.local), iter(self.local[len(self.ring_stores) :])
        views = []
        for number, (store, parts) in enumerate(zip(self.stores, pool_parts(self.stores, self.coding), strict=True)):
            if self.coding and number in self.coding.balances:
                own = [next(pools) if self.page_table.is_paged else next(pools)[rows] for _ in parts]
                balance = self.coding.balances[number]
                views.append(coded_view(own, (next(edges), next(edges)), balance, self.coding.key_bits))
            else:
                keys = next(source := rings if store.window else pools)
                views.append(KVView(keys, keys[..., : store.value_size] if store.is_latent else next(source)))
        return views

    def pages_of(self, rows: slice = slice(None)) -> Tensor | None:
        """Those rows' page table, as a view takes it."""
        if not self.page_table.is_paged:
            return None
        return self.page_table.entries[rows].int().to(self.device, non_blocking=True)

    def first_positions(self, store: int, row: int, count: int) -> list[Tensor]:
        """Copies of a row's first plain K and V, as [count, elements]. A ring holds them only until it comes round."""
        rows, positions = torch.full((count,), row, device="cpu"), torch.arange(count, device="cpu")
        view = self.views()[store]
        if self.stores[store].window:
            positions %= view.page
        else:
            rows, positions = self.page_table.locate(rows, positions)
        return [each[rows, :, positions].flatten(1) for each in (view.keys, view.values)]

    def use(self, work: Callable[[], None]) -> None:
        """Runs `work` while other threads wait. If it fails, the room that it made is given back."""
        with self._lock:
            # The stack says so, since an interrupt could leave a flag set.
            uses = (frame.f_locals["self"] for frame in calling_frames() if frame.f_code is Cache.use.__code__)
            if sum(each is self for each in uses) > 1:
                raise ValueError("The cache is in use by a call that has not returned. Pass copy.copy(cache).")
            self._recover()
            pages = self.page_table.pages
            try:
                work()
            except BaseException:
                self._recover()
                if 0 < pages < self.page_table.pages and self._rows:
                    kept = [(number, row.length) for number, row in enumerate(self._rows)]
                    self._move(self.page_table.successor(kept, [count + 1 for _, count in kept]), kept)
                raise

    def hold(self, pools: list[Tensor], page_table: PageTable, rows: list[Row], local: list[Tensor]) -> None:
        held = [_Pool(each, page_table) for each in pools]
        vars(self).update(_pools=held, page_table=page_table, _rows=rows, local=local, _sketches={})

    def restart(self, decoder: Decoder, origin: object, coding: Coding | None) -> None:
        """Empties it, for a model that computes something else, or for another dtype."""
        vars(self).update(vars(Cache(decoder, coding)), origin=origin, _lock=self._lock)

    def check_fits(self, decoder: Decoder) -> None:
        moved = decoder.embedding.dtype != self._dtype or self.device != decoder.device
        if not moved and any(own() is each for own, each in zip(self._model, _identity_of(decoder), strict=True)):
            if (ours := self.stores[0].dtype) != (theirs := decoder.spec.stores[0].dtype):
                raise ValueError(
                    f"The cache holds {ours}, but the model now gives {theirs}. "
                    "Use a cache under the torch.autocast setting that it was begun with."
                )
            if (self.stores, self._state_forms) == (decoder.spec.stores, state_forms(decoder)):
                return
        raise ValueError("The cache belongs to another model, or the model has changed its layers, dtype or device.")

    def check_room(self, rows: int, longest: int) -> None:
        """Checks the memory before anything is fed, when rows may yet share all but a page each."""
        self._check_memory(rows, longest, longest + (rows - 1) * PAGE)

    def arrange(self, kept: Kept, needs: list[int]) -> None:
        """Replaces the rows. Each new one is resumed from what it keeps, and gets room for as many as it `needs`."""
        page_table = self.page_table.successor(kept, needs)
        self._check_memory(len(needs), page_table.capacity, page_table.pages * PAGE)
        stay = all(old == new or not count for new, (old, count) in enumerate(kept))
        is_in_place = stay and len(kept) == len(self._rows)
        has_pages = page_table.is_paged or self.page_table.is_paged
        if is_in_place and not has_pages and page_table.capacity <= self.page_table.capacity:
            page_table = self.page_table
        ring_shapes = [shape for shape, _ in self._local_forms(len(kept), page_table.capacity)]
        has_rings = [each.shape for each in self.local] == ring_shapes
        local = self.local if is_in_place and has_rings else self._new_local(len(kept), page_table.capacity)
        cut, rows = [self._rows[old].cut_to(count) if count else Row() for old, count in kept], []
        if local is self.local:  # which is about to be written
            self._rows = cut
        for number, ((old, count), row) in enumerate(zip(kept, cut, strict=True)):
            if not count:
                for state in local[len(self.ring_stores) :]:
                    state[number].zero_()
            elif not (row.rewinds or row.is_live):
                _restore(row.checkpoints[-1].tensors, local, number)
            elif local is not self.local:
                _restore(tuple(each[old] for each in self.local), local, number)
            rewinds = not self._state_forms and all(needs[number] <= each.window for each in self.stores if each.window)
            lacks_edges = bool(self.coding and count and row.rewinds and not row.is_live)
            rows.append(replace(row, rewinds=rewinds, is_live=not lacks_edges))
        self._move(page_table, kept, _rows=rows, local=local)
        if not all(row.is_live for row in rows):
            self._restore_edges()

    def _restore_edges(self) -> None:
        """Gives the rows that were cut their newest positions again, from the codes."""
        lengths = [0 if row.is_live else row.length for row in self._rows]
        batch = Batch(*torch.tensor([range(len(lengths)), lengths], dtype=torch.int32, device="cpu").to(self.device))
        views, pages = self.views(), self.pages_of()
        with without_autocast(self.device):
            for number in self.coded_stores:
                kernels_for(self.device).restore_edges(replace(views[number], pages=pages), batch, has_sink=True)
        self._rows = [replace(row, is_live=True) for row in self._rows]

    def begin_turn(self, number: int, stem: int, turn: int) -> None:
        self._rows[number] = replace(self._rows[number], stem=stem, turn=turn)

    def unsettle(self, rows: slice) -> None:
        """Notes that those rows are about to be fed. If that fails, their local state is half-way."""
        self._rows[rows] = [replace(row, is_live=False) for row in self._rows[rows]]

    def extend(self, number: int, token_keys: Tensor, densely: bool, **facts: Any) -> None:
        """Notes that a row now holds those tokens. `facts` are other fields of its `Row`."""
        self._rows[number] = replace(self._rows[number].extended(token_keys, densely), **facts)

    def crop(self, counts: list[int]) -> None:
        self._rows = [row.cut_to(count) for row, count in zip(self._rows, counts, strict=True)]

    def sketch(self, decoder: Decoder, stores: set[int]) -> dict[int, Sketch]:
        """The sketches of those stores, which it first extends to every whole block."""
        if not stores:
            return {}
        if stores != set(self._sketches):
            vars(self).update(_sketches={}, _rows=[replace(row, sketched=0) for row in self._rows])
            balances = balances_of(decoder)
            self._sketches = {
                each: new_sketch(self.stores[each], self.page_table, balances[each][None]) for each in stores
            }
        forms, views, pages = {self.stores[each] for each in stores}, self.views(), self.pages_of()
        spans = {form: unsketched_blocks(form, self.page_table, self._rows) for form in forms}
        for number, sketch in self._sketches.items():
            if any(spans[store := self.stores[number]]):
                view = replace(views[number], pages=None if store.window else pages, sketch=sketch)
                with without_autocast(self.device):
                    kernels_for(self.device).sketch_blocks(view, spans[store])
        self._rows = [replace(row, sketched=row.length // PAGE) for row in self._rows]
        return self._sketches

    def take_checkpoints(self, sources: list[Any]) -> None:
        """Gives one to each row that lacks it at its end. Rows whose `sources` are equal are alike, and share it."""
        taken: dict[Any, tuple[Tensor, ...]] = {}
        for number, (row, source) in enumerate(zip(self._rows, sources, strict=True)):
            if row.is_live and row.lacks_checkpoint_at(row.length):
                if source not in taken:
                    taken[source] = tuple(each[number].clone() for each in self.local)
                self._rows[number] = row.with_checkpoint(taken[source])

    def _new_local(self, rows: int, capacity: int) -> list[Tensor]:
        return [self._allocate(shape, dtype) for shape, dtype in self._local_forms(rows, capacity)]

    def _local_forms(self, rows: int, capacity: int) -> list[Form]:
        forms = row_forms(self.stores, self.coding, capacity) + self._state_forms
        return [((rows, *shape), dtype) for shape, dtype in forms]

    def _move(self, page_table: PageTable, kept: Kept, **with_it: Any) -> None:
        """Moves one tensor at a time, so it never needs the memory of two caches. The other attributes change last."""
        sketches = self._sketches
        if page_table is not self.page_table:
            self._sketches = {}
            sketches = moved_sketches(sketches, self.stores, self.page_table, page_table, kept)
            copy_forth, copy_back = self.page_table.copiers(page_table, kept)
            counts = dict(sorted(kept))
            rows = [row.cut_to(counts.get(number, 0)) for number, row in enumerate(self._rows)]
            self._retreat = _Retreat(copy_back, rows)
            for index in range(len(self._pools)):
                self._move_pool(index, page_table, copy_forth)
        vars(self).update(with_it, page_table=page_table, _sketches=sketches, _retreat=None)

    def _recover(self) -> None:
        """Undoes a move that has not finished. If this fails too, a later one goes on from there."""
        for index in range(len(self._pools)):
            if self._retreat is not None and self._pools[index].page_table is not self.page_table:
                self._rows = self._retreat.rows
                self._move_pool(index, self.page_table, self._retreat.copy_back)
        self._retreat = None

    def _move_pool(self, index: int, page_table: PageTable, copy_pages: Copier) -> None:
        old = self._pools[index].tensor
        new = self._allocate(page_table.shape(old.shape[1], old.shape[3]), old.dtype)
        self._pools[index] = _Pool(copy_pages(old, new), page_table)

    def _check_memory(self, rows: int, capacity: int, positions: int) -> None:
        pooled = positions * sum(each.shape[1] * each.shape[3] * each.itemsize for each in self.pools)
        local = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._local_forms(rows, capacity))
        what = f"A cache of {rows} × {capacity:,} positions, for the prompt and max_new_tokens,"
        check_memory(what, pooled + local + 16 * rows * capacity, self.device)  # and the ids

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)


def _identity_of(decoder: Decoder) -> tuple[Any, Any]:
    """The two objects that identify a model. It is the same as long as it keeps either."""
    return decoder.embedding, decoder.inner.config


def _restore(saved: tuple[Tensor, ...], local: list[Tensor], row: int) -> None:
    """Copies saved local state into a row. A ring may be of another size, but then neither has come round."""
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
