"""Top-K of a slow head's scores."""

from sfi_compile.kernels.buffers import Heads, Policy, Ranking, Rows
from sfi_compile.kernels.ranks_torch import candidate_ranks, heads_where


def top_k(rows: Rows, heads: Heads, ranking: Ranking, policy: Policy) -> None:
    """Fill `ranking.chosen`. Ties go to the newer candidate."""
    for row, head in heads_where(heads.slow):
        candidates = candidate_ranks(rows, row, policy)
        count = candidates.stop - candidates.start
        best = ranking.scores[row, head, :count].argsort(stable=True)[max(count - policy.selected, 0) :]
        ranking.chosen[row, head, : len(best)] = best.sort().values
