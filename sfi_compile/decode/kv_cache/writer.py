"""Writes prefill's K and V into a cache, leaving out their padding."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from sfi_compile.decode.kv_cache.cache import Cache
from sfi_compile.kernels import kernels_for
from sfi_compile.kernels.common.step import Batch
from sfi_compile.kernels.common.view import KVView
from sfi_compile.runtime.ops import without_autocast


class Writer:
    """Stores the K and V of some rows' new tokens from position `start` on. `is_token` [B, W] is on the CPU."""

    def __init__(self, cache: Cache, rows: slice, start: int, is_token: Tensor) -> None:
        self._cache, self._rows, self._start, self._is_token = cache, rows, start, is_token
        self.views, self.pages = cache.views(rows), cache.pages_of(rows)
        self._indices, self._kernels = dict[int | None, Tensor](), kernels_for(cache.device)
        self._is_packed = bool((is_token[:, :-1] >= is_token[:, 1:]).all())  # any padding is on the right

    def write(self, store: int, keys: Tensor, values: Tensor) -> None:
        view, form = self.views[store], self._cache.stores[store]
        if view.codes is not None:
            self._encode(replace(view, pages=self.pages), keys, values)
            return
        stored = view.keys, view.values
        pairs = list(zip(stored, (keys, values), strict=True))[: 1 if form.is_latent else 2]
        ring = stored[0].shape[2] if form.window else None
        if ring is None and self.pages is None and self._is_packed:  # the padding goes along, in a quicker plain copy
            for target, new in pairs:
                target[self._rows, :, self._start : self._start + new.shape[2]] = new
            return
        if ring not in self._indices:
            self._indices[ring] = self._find_indices(ring)
        blocks, offsets, rows, places = self._indices[ring]
        for target, new in pairs:
            target[blocks, :, offsets] = new[rows, :, places]

    def widened(self, store: int, keys: Tensor, values: Tensor) -> KVView:
        """Whole rows of a low-bit store that was given those. In pages, rows start alike, so only the first."""
        view, longest = replace(self.views[store], pages=self.pages), self._start + keys.shape[2]
        rows = len(keys) if self.pages is None else 1
        wide_keys, wide_values = (
            each.new_empty(rows, each.shape[1], longest, each.shape[3]) for each in (view.keys, view.values)
        )
        wide = KVView(wide_keys, wide_values)
        with without_autocast(self._cache.device):
            batch = self._batch._replace(lengths=self._batch.lengths[:rows])
            self._kernels.widen(view, KVView(keys, values), wide, batch, longest)
        return wide

    @cached_property
    def _batch(self) -> Batch:
        counts = self._is_token.sum(1)
        columns = torch.arange(len(counts), device="cpu") + self._rows.start, self._start + counts, counts
        slots, lengths, queries = (each.int().to(self._cache.device, non_blocking=True) for each in columns)
        return Batch(slots, lengths, queries=queries)

    def _encode(self, view: KVView, keys: Tensor, values: Tensor) -> None:
        if not self._is_packed:
            order = self._is_token.logical_not().argsort(dim=1, stable=True).to(keys.device)[:, None, :, None]
            keys, values = (each.take_along_dim(order, 2) for each in (keys, values))
        with without_autocast(self._cache.device):
            self._kernels.encode(view, KVView(keys, values), self._batch, keys.shape[2])

    def _find_indices(self, ring: int | None) -> Tensor:
        logical, counts = self._is_token.cumsum(1) - 1, self._is_token.sum(1, keepdim=True)
        rows, places = (self._is_token if ring is None else self._is_token & (logical >= counts - ring)).nonzero().T
        own, positions = self._rows.start + rows, self._start + logical[rows, places]
        blocks, offsets = self._cache.page_table.locate(own, positions) if ring is None else (own, positions % ring)
        return torch.stack([blocks, offsets, rows, places]).to(self._cache.device)
