"""Writes prefill's K and V into a cache, leaving out their padding."""

import torch
from torch import Tensor

from sfi_compile.decode.kv_cache.cache import FP8, Cache
from sfi_compile.kernels.common.addressing_reference import encoded


class Writer:
    """Stores the K and V of some rows' new tokens from position `start` on. `is_token` [B, W] is on the CPU."""

    def __init__(self, cache: Cache, rows: slice, start: int, is_token: Tensor) -> None:
        self._cache, self._rows, self._start, self._is_token = cache, rows, start, is_token
        self._stored, self._indices = cache.keys_and_values(), dict[int | None, Tensor]()
        # Side by side, padding on the right can go along, and a plain copy is quicker.
        self._is_one_block = not cache.page_table.is_paged and bool((is_token[:, :-1] >= is_token[:, 1:]).all())

    def write(self, store: int, keys: Tensor, values: Tensor) -> None:
        stored, form = self._stored[store], self._cache.stores[store]
        if (scales := self._cache.scales_of(store)) is not None:
            keys, values = (encoded(new, own[:, None], FP8) for new, own in zip((keys, values), scales, strict=True))
        pairs = list(zip(stored, (keys, values), strict=True))[: 1 if form.is_latent else 2]
        ring = stored[0].shape[2] if form.window else None
        if ring is None and self._is_one_block:
            for target, new in pairs:
                target[self._rows, :, self._start : self._start + new.shape[2]] = new
            return
        if ring not in self._indices:
            self._indices[ring] = self._find_indices(ring)
        blocks, offsets, rows, places = self._indices[ring]
        for target, new in pairs:
            target[blocks, :, offsets] = new[rows, :, places]

    def _find_indices(self, ring: int | None) -> Tensor:
        logical, counts = self._is_token.cumsum(1) - 1, self._is_token.sum(1, keepdim=True)
        rows, places = (self._is_token if ring is None else self._is_token & (logical >= counts - ring)).nonzero().T
        own, positions = self._rows.start + rows, self._start + logical[rows, places]
        blocks, offsets = self._cache.page_table.locate(own, positions) if ring is None else (own, positions % ring)
        return torch.stack([blocks, offsets, rows, places]).to(self._cache.device)
