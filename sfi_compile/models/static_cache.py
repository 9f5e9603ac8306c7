"""transformers' caches, for measuring its own loop and the backend."""

import copy
import inspect
import math
from functools import partial
from typing import Any

import torch

from sfi_compile.config import Config
from sfi_compile.models.config import cache_argument
from sfi_compile.models.hf_generate.prefill import run_prefill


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


class StaticRow:
    """One row in a static cache with layers of any kind. A copy of it has a cache of its own."""

    def __init__(self, model: Any, length: int) -> None:
        from transformers import StaticCache

        self._model = model
        self._inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.tokens: list[int] = []
        self.capacity = math.ceil(length / 128) * 128
        self.mask = torch.ones(1, self.capacity, dtype=torch.int64, device=model.device)  # ALiBi takes its length
        self._cache = StaticCache(config=model.config, max_cache_len=self.capacity)

    def __copy__(self) -> "StaticRow":
        fork = object.__new__(StaticRow)
        vars(fork).update(vars(self), _cache=copy.deepcopy(self._cache))
        return fork

    @property
    def keywords(self) -> dict[str, Any]:
        return {cache_argument(self._inner): self._cache, "use_cache": True}

    @property
    def stored(self) -> list[torch.Tensor]:
        """The K and V of the layers that have full attention."""
        full = (layer for layer in self._cache.layers if not getattr(layer, "is_sliding", True))
        return [each for layer in full for each in (layer.keys, layer.values) if each is not None and each.numel()]

    def feed(self, tokens: list[int], chunk: int, config: Config | None = None) -> Any:
        """Returns the logits after the last, [1, V]. With a `config`, it feeds them as the one-liner does."""
        keep = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(self._inner.forward).parameters else {}
        logits = None
        chunk = max(len(tokens), 1) if config else chunk
        for start in range(0, len(tokens), chunk):
            ids = torch.tensor([tokens[start : start + chunk]], device=self._model.device)
            run = partial(self._model, ids, attention_mask=self.mask, **self.keywords, **keep)
            logits = (run_prefill(self._model, config, ids, self.keywords, run) if config else run()).logits[:, -1]
        self.tokens = self.tokens + tokens
        return logits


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
