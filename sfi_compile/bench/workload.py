"""What every timed decoder works on: one filled cache, and the text that comes next."""

from typing import Any

import torch
from torch import Tensor

from sfi_compile.bench.models import ModelSource
from sfi_compile.models.static_cache import RewindableCache

WARM_UP_STEPS = 4
_PREFILL_CHUNK = 1024


def text_rows(ids: list[int], batch: int, length: int) -> Tensor:
    """Rows start evenly spread over the text, which repeats if it is short."""
    places = torch.arange(batch)[:, None] * (len(ids) // batch) + torch.arange(length)
    return torch.tensor(ids)[places % len(ids)]


class Workload:
    """A static cache of `length` positions, of which the first `context` are filled."""

    def __init__(self, source: ModelSource, model: Any, text: str, batch: int, context: int, length: int) -> None:
        self.model, self.batch, self.context, self.device = model, batch, context, model.device
        ids, self.trigger_option = source.tokenize(text)
        self.tokens = text_rows(ids, batch, length).to(self.device)
        self.cache = RewindableCache(model, length)
        for chunk in self.tokens[:, : 1 if source.is_random else context].split(_PREFILL_CHUNK, 1):
            model.base_model(chunk, **self.cache.keywords)
        if source.is_random:
            for layer in self.cache.layers:
                layer.keys.normal_()
                layer.values.normal_()

    @property
    def cache_bytes(self) -> int:
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in self.cache.layers)
