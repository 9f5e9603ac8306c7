"""The report's counts of rounds, and in exact mode all others too. The host learns them from each round's results."""

import torch

from sfi_compile.decode.engine.layers import Layers
from sfi_compile.decode.engine.transcript import Taken
from sfi_compile.decode.speculative.costs import Draft
from sfi_compile.decode.speculative.gains import Facts
from sfi_compile.decode.speculative.planner import RoundPlan
from sfi_compile.kernels.sampled import position_bytes, reads_for
from sfi_compile.runtime import counters


class Tally:
    def __init__(self, layers: Layers, method: str, is_exact: bool) -> None:
        self._is_exact, self._budgets = is_exact, layers.budgets
        coverage = counters.Coverage("exact" if is_exact else method, layers.rewritten, layers.skipped)
        self._counters = counters.counters_for(torch.device("cpu"), coverage)
        sizes = [(each.shape.layers * each.shape.heads, *position_bytes(each.shape)) for each in layers.selecting]
        self._heads = sum(heads for heads, _, _ in sizes)
        self._scanned_heads = sum(heads * scanned / whole for heads, scanned, whole in sizes)

    def add_round(self, plan: RoundPlan | None, taken: list[Taken], facts: list[Facts], lengths: list[int]) -> None:
        """Counts a round before which each row's next dense step would have read its `lengths` positions."""
        rows = zip(taken, facts, lengths, strict=True)
        if counts := [self._counts(plan.draft if plan else Draft(1), *each) for each in rows if each[0].number]:
            _, *totals = map(sum, zip(*counts, strict=True))
            counters.add(self._counters, [(1 + plan.draft_steps if plan else 1) * self._is_exact, *totals])

    def _counts(self, draft: Draft, taken: Taken, facts: Facts, length: int) -> counters.Counts:
        of_drafts = 1, taken.number, facts.drafted, min(taken.accepted, taken.number)
        if not self._is_exact:  # so there are no draft steps, and the device counts its reads
            return counters.Counts(0, 0, 0, 0, 0, 0, *of_drafts)
        budget, lengths = self._budgets[draft], range(length, length + facts.steps)
        sampled = [each for each in lengths if each > budget.most_read_whole]
        reads = sum(lengths) + sum(reads_for(budget, each) - each for each in sampled) + length + facts.drafted
        scanned = int(self._scanned_heads * (sum(sampled) - len(sampled) * budget.recent))
        heads, dense_reads = self._heads, sum(range(length, length + taken.number))
        return counters.Counts(
            0, heads * (facts.steps + 1), heads, heads * reads, heads * dense_reads, scanned, *of_drafts
        )
