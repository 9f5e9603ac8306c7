"""One layer's attention: over sink + selected + recent for fast heads, and over everything for slow ones."""

import torch
from torch import Tensor

from sfi_compile.kernels.buffers import Attention, Evidence, Heads, Partials, Policy, Rows
from sfi_compile.kernels.drift_torch import check_drift
from sfi_compile.kernels.ranks_torch import fast_subset, heads_where, positions_from


def attend(
    attention: Attention,
    output: Tensor,
    rows: Rows,
    heads: Heads,
    partials: Partials,
    evidence: Evidence | None,
    policy: Policy,
) -> None:
    """Fill `output` [B, H * G, 1, D]. A row with no valid position gets zeros. A guard may flag more heads."""
    if evidence is not None and policy.drift_limit is not None:
        check_drift(attention.query, rows, heads, policy)
    by_head = (attention.keys.shape[1], -1)
    query, output = attention.query[:, :, 0].unflatten(1, by_head), output[:, :, 0].unflatten(1, by_head)
    for row, head in heads_where(heads.slow == 0):
        kept, recent = fast_subset(rows, heads, row, head, policy)
        keys = _subset(attention.keys, heads.packed_keys, row, head, kept, recent)
        logits = query[row, head].float() @ keys.T * attention.scale
        if attention.bias is not None:
            logits += torch.cat([attention.bias[row, kept], attention.bias[row, recent]])
        weights = logits.softmax(-1)
        output[row, head] = weights @ _subset(attention.values, heads.packed_values, row, head, kept, recent)
        if policy.far_limit is not None:
            far = weights[:, policy.sink : len(kept)].sum(-1)
            heads.slow[row, head] = ((far - heads.far[row, head]).abs() > policy.far_limit).any()

    for row, head in heads_where(heads.slow):
        valid = positions_from(rows, row, 0)
        keys = attention.keys[row, head, valid].float()
        logits = query[row, head].float() @ keys.T * attention.scale
        if attention.bias is not None:
            logits += attention.bias[row, valid]
        output[row, head] = logits.softmax(-1) @ attention.values[row, head, valid].float()
        if evidence is not None:
            evidence.logits[row, head, :, : len(keys)] = logits
            evidence.log_sums[row, head] = logits.logsumexp(-1)
            if evidence.key_norms is not None:
                evidence.key_norms[row, head, : len(keys)] = keys.norm(dim=-1)


def _subset(cache: Tensor, packed: Tensor | None, row: int, head: int, kept: Tensor, recent: slice | Tensor) -> Tensor:
    if not len(kept):
        return cache[row, head, recent].float()
    older = cache[row, head].index_select(0, kept) if packed is None else packed[row, head, : len(kept)]
    return torch.cat([older, cache[row, head, recent]]).float()
