"""Exact mode's counts for the report. The host learns all that they need from each round's results."""

import torch

from sfi_compile.config import Config
from sfi_compile.decode.cache import Cache
from sfi_compile.kernels.buffers import Policy
from sfi_compile.runtime import counters
from sfi_compile.runtime.plan import LEFT_DENSE


class Tally:
    def __init__(self, config: Config, cache: Cache, layer_names: list[str]) -> None:
        dense = config.dense_layers
        rewritten = tuple(name for layer, name in enumerate(layer_names) if layer not in dense)
        skipped = tuple((layer_names[layer], LEFT_DENSE) for layer in dense)
        self._counters = counters.counters_for(torch.device("cpu"), rewritten, skipped)
        self._heads = sum(keys.shape[1] for layer, keys in enumerate(cache.keys) if layer not in dense)
        self._budget = Policy.of(config).budget
        self._rows: list[counters.Counts] = []

    def add_row(self, length: int, fast_steps: int, drafted: int, accepted: int, taken: int) -> None:
        """Of a round before which the row's next dense step would have read `length` positions."""
        fast_reads = fast_steps * min(length - 1, self._budget) + fast_steps * (fast_steps + 1) // 2
        dense_reads = taken * length + taken * (taken - 1) // 2
        heads, reads = self._heads, fast_reads + length + drafted
        counts = counters.Counts(0, heads * (fast_steps + 1), heads, heads * reads, heads * dense_reads)
        self._rows.append(counts._replace(rounds=1, round_tokens=taken, drafted=drafted, accepted=accepted))

    def close_round(self, steps: int) -> None:
        if self._rows:
            counters.add(self._counters, [steps, *map(sum, list(zip(*self._rows, strict=True))[1:])])
        self._rows = []
