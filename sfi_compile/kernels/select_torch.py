"""From the chosen candidates to a slow head's new selection."""

import torch
from torch import Tensor

from sfi_compile.kernels.buffers import Evidence, Heads, Policy, Ranking, Rows
from sfi_compile.kernels.ranks_torch import candidate_ranks, heads_where, kept_count, positions_of, valid_count


def keep(evidence: Evidence, rows: Rows, heads: Heads, ranking: Ranking, policy: Policy) -> None:
    """Store sink + chosen as positions, where recent starts, and the `far` that the far guard will compare with."""
    for row, head in heads_where(heads.slow):
        candidates = candidate_ranks(rows, row, policy)
        heads.recent_start[row, head] = candidates.stop
        sink = torch.arange(candidates.start, device=heads.kept.device)
        selected = len(sink) + ranking.chosen[row, head, : kept_count(heads, row, head, policy) - len(sink)]
        kept = torch.cat([sink, selected])
        heads.kept[row, head, : len(kept)] = positions_of(rows, row, kept)
        if policy.far_limit is None:
            continue
        logits = evidence.logits[row, head]
        assert evidence.sink_logits is not None
        recent = logits[:, candidates.stop : valid_count(rows, row)]
        weights = torch.cat([logits[:, kept], recent, evidence.sink_logits[row, head, :, None]], -1).softmax(-1)
        heads.far[row, head] = weights[:, len(sink) : len(kept)].sum(-1)


def pack(keys: Tensor, values: Tensor, heads: Heads, policy: Policy) -> None:
    """Copy the kept positions' K and V next to each other."""
    assert heads.packed_keys is not None and heads.packed_values is not None
    for row, head in heads_where(heads.slow):
        kept = heads.kept[row, head, : kept_count(heads, row, head, policy)]
        heads.packed_keys[row, head, : len(kept)] = keys[row, head, kept]
        heads.packed_values[row, head, : len(kept)] = values[row, head, kept]
