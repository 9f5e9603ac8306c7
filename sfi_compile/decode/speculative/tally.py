"""Exact mode's counts for the report. The host learns all that they need from each round's results."""

import torch

from sfi_compile.decode.engine.layers import Layers
from sfi_compile.kernels.common.step import Budget
from sfi_compile.kernels.sampled import position_bytes
from sfi_compile.runtime import counters


class Tally:
    def __init__(self, layers: Layers) -> None:
        coverage = counters.Coverage("exact", layers.rewritten, layers.skipped)
        self._counters = counters.counters_for(torch.device("cpu"), coverage)
        sizes = [(each.shape.layers * each.shape.heads, *position_bytes(each.shape)) for each in layers.selecting]
        self._heads = sum(heads for heads, _, _ in sizes)
        self._scanned_heads = sum(heads * scanned / whole for heads, scanned, whole in sizes)
        self._rows: list[counters.Counts] = []

    def add_row(self, length: int, budget: Budget, draft_steps: int, drafted: int, accepted: int, taken: int) -> None:
        """Counts a round before which the row's next dense step would have read `length` positions."""
        lengths = range(length, length + draft_steps)
        sampled = [each for each in lengths if each > budget.most_read_whole]
        reads = sum(lengths) - sum(sampled) + len(sampled) * budget.size + length + drafted
        scanned = int(self._scanned_heads * (sum(sampled) - len(sampled) * budget.recent))
        heads, dense_reads = self._heads, sum(range(length, length + taken))
        counts = counters.Counts(0, heads * (draft_steps + 1), heads, heads * reads, heads * dense_reads, scanned)
        self._rows.append(counts._replace(rounds=1, round_tokens=taken, drafted=drafted, accepted=accepted))

    def close_round(self, steps: int) -> None:
        if self._rows:
            counters.add(self._counters, [steps, *map(sum, list(zip(*self._rows, strict=True))[1:])])
        self._rows = []
