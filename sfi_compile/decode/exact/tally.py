"""Exact mode's counts for the report. The host learns all that they need from each round's results."""

import torch

from sfi_compile.decode.layers import Layers
from sfi_compile.runtime import counters


class Tally:
    def __init__(self, layers: Layers, budget: int) -> None:
        self._counters = counters.counters_for(torch.device("cpu"), layers.rewritten, layers.skipped)
        self._heads, self._budget = sum(state.shape.layers * state.shape.heads for state in layers.selecting), budget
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
