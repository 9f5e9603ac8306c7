"""A verification stores the K and V of a whole tree. This moves those of each row's accepted path into place."""

from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor

from sfi_compile.decode.kv_cache.cache import Cache
from sfi_compile.kernels import kernels_for
from sfi_compile.kernels.common.view import KVView
from sfi_compile.models.probe.spec import Store


class Paths:
    """As `Layers`, it holds a cache only from `bind` to `release`, and its graphs serve any of the same shape."""

    def __init__(self, cache: Cache) -> None:
        self._kernels, self._pages = kernels_for(cache.device), cache.pages_of()
        self._addresses = {
            store: torch.zeros(cache.stores.count(store), 2, dtype=torch.int64, device=cache.device)
            for store in dict.fromkeys(cache.stores)
        }
        self._views: dict[Store, list[KVView]] = defaultdict(list)  # stores that are alike take one launch

    def bind(self, cache: Cache) -> None:
        if self._pages is not None:
            self._pages.copy_(cache.page_table.entries)
        for store, view in zip(cache.stores, cache.views(), strict=True):
            self._views[store].append(replace(view, pages=None if store.window else self._pages))
        for store, views in self._views.items():
            addresses = [(each.keys.data_ptr(), each.values.data_ptr()) for each in views]
            self._addresses[store].copy_(torch.tensor(addresses, device="cpu"))

    def release(self) -> None:
        self._views.clear()

    def keep(self, lengths: Tensor, paths: Tensor) -> None:
        for store, views in self._views.items():
            self._kernels.keep_paths(views, self._addresses[store], lengths, paths)
