"""A static cache that is filled once, and then decoded from many times."""

import math
from typing import Any

from sfi_compile.models.config import cache_argument


class RewindableCache:
    def __init__(self, model: Any, length: int) -> None:
        from transformers import StaticCache

        self.model, self.capacity = model, math.ceil(length / 128) * 128
        cache = StaticCache(config=model.config, max_cache_len=self.capacity)
        if any(getattr(layer, "is_sliding", True) for layer in cache.layers):
            raise ValueError("This command needs full attention in every layer, and the model has other kinds.")
        self.layers = cache.layers
        self.keywords = {cache_argument(model): cache}

    def rewind(self, length: int) -> None:
        for layer in self.layers:
            layer.cumulative_length.fill_(length)

    def as_dynamic(self) -> Any:
        """Uses this cache up: a dynamic cache copies itself, and there may be no room for both."""
        from transformers import DynamicCache

        cache = DynamicCache(config=self.model.config)
        for index, static in enumerate(self.layers):
            cache.update(static.keys[:, :, :1], static.values[:, :, :1], index)
            cache.layers[index].keys, cache.layers[index].values = static.keys, static.values
            static.keys = static.values = None
        return cache
