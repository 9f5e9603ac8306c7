"""A static cache that is filled once, and then decoded from many times."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sfi_compile.backend.model_config import cache_argument
from sfi_compile.config import Config
from sfi_compile.runtime import store
from sfi_compile.runtime.state import CacheState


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

    def compile(self, config: Config, tokens: Tensor) -> tuple[Any, list[CacheState]]:
        """The model on the backend, and its states on this cache. Takes one step, on `tokens`."""
        config = replace(config, strict=True)
        compiled = torch.compile(self.model, backend="sfi", options=vars(config))
        try:
            compiled(tokens, **self.keywords)
        except RuntimeError as error:
            if "nothing to rewrite" in str(error):
                raise ValueError(error) from None
            raise
        states = [state for layer in self.layers for state in store.states_of(layer.keys)]
        return compiled, [state for state in states if state.config == config]
