"""transformers' caches, for measuring its own loop and the backend."""

import math
from typing import Any

import torch

from sfi_compile.models.config import cache_argument


class RewindableCache:
    """A static cache that is filled once, and then decoded from many times."""

    def __init__(self, model: Any, length: int) -> None:
        from transformers import StaticCache

        self.capacity = math.ceil(length / 128) * 128
        cache = StaticCache(config=model.config, max_cache_len=self.capacity)
        if any(getattr(layer, "is_sliding", True) for layer in cache.layers):
            raise ValueError("This command needs full attention in every layer, and the model has other kinds.")
        self.layers = cache.layers
        self.keywords = {cache_argument(model): cache}

    def rewind(self, length: int) -> None:
        for layer in self.layers:
            layer.cumulative_length.fill_(length)


def random_dynamic_cache(model: Any, rows: int, length: int) -> dict[str, Any]:
    """The keyword for transformers' usual cache, with `length` positions of random K and V."""
    from transformers import DynamicCache

    cache = DynamicCache(config=model.config)
    keywords = {cache_argument(model): cache}
    model(torch.zeros(rows, 1, dtype=torch.int64, device=model.device), use_cache=True, **keywords)
    for index, layer in enumerate(cache.layers):
        if length > 1 and getattr(layer, "keys", None) is not None:  # a recurrent layer has none
            keys, values = (each.repeat(1, 1, length - 1, 1).normal_() for each in (layer.keys, layer.values))
            cache.update(keys, values, index)
    return keywords
