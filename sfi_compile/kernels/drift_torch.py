"""The drift guard: how far a head's query has moved, weighed by how much its selections have missed."""

import torch
from torch import Tensor

from sfi_compile.kernels import drift
from sfi_compile.kernels.buffers import Evidence, Heads, Policy, Ranking, Rows
from sfi_compile.kernels.ranks_torch import heads_where, positions_of


def check_drift(query: Tensor, rows: Rows, heads: Heads, policy: Policy) -> None:
    """Flag the heads at risk. Every slow head then takes this query as its anchor."""
    assert policy.drift_limit is not None
    query = query.reshape(heads.anchor.shape).float()
    steps = rows.steps[:, None, None]
    heads.miss.masked_fill_(steps == 0, drift.MISS_PRIOR)
    heads.miss_count.masked_fill_(steps == 0, drift.MISS_PRIOR_WEIGHT)
    size = (query.square() + heads.anchor.square()).sum(-1)
    moved = (query - heads.anchor).square().sum(-1) / size.clamp(min=drift.DRIFT_FLOOR)
    usual = heads.usual_drift + (moved - heads.usual_drift) / steps.clamp(1, drift.DRIFT_MEMORY)
    heads.usual_drift.copy_(usual.where(steps > 0, 0))
    risk = (heads.miss * (moved / usual.clamp(min=drift.DRIFT_FLOOR)) ** drift.DRIFT_POWER).mean(-1)
    skips_some = heads.recent_start > policy.sink + policy.selected
    heads.slow.masked_fill_(skips_some & (risk.sqrt() > policy.drift_limit), 1)
    heads.anchor.copy_(query.where(heads.slow[..., None, None] != 0, heads.anchor))


def note_misses(evidence: Evidence, rows: Rows, heads: Heads, ranking: Ranking, policy: Policy) -> None:
    """Fold what each slow head's old selection would have missed into its record. Runs before `keep`."""
    for row, head in heads_where(heads.slow):
        older = int(heads.recent_start[row, head])
        # A selection that left nothing out says nothing about the head.
        if rows.steps[row] == 0 or older <= policy.sink + policy.selected:
            continue
        positions = positions_of(rows, row, torch.arange(older, device=heads.kept.device))
        kept_ranks = torch.searchsorted(positions, heads.kept[row, head, : policy.sink + policy.selected].long())
        weights = (evidence.logits[row, head, :, :older] - evidence.log_sums[row, head, :, None]).exp()
        missed = weights.index_fill(1, kept_ranks, 0).square().sum(-1)
        count = heads.miss_count[row, head].add_(1).clamp_(max=drift.MISS_MEMORY)
        heads.miss[row, head] += (missed - heads.miss[row, head]) / count
