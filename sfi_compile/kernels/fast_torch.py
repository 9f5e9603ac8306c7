"""Attention over sink + selected + recent, and the guard that accepts or discards it."""

import torch
from torch import Tensor

from sfi_compile.kernels.buffers import Attention, Heads, Partials, Policy, Rows
from sfi_compile.kernels.drift_torch import check_drift
from sfi_compile.kernels.ranks_torch import heads_where, kept_count, positions_from


def fast_attention(attention: Attention, rows: Rows, heads: Heads, partials: Partials, policy: Policy) -> None:
    """Leave the result of each head that is not slow in `partials`."""
    head_count = attention.keys.shape[1]
    query = attention.query[:, :, 0].unflatten(1, (head_count, -1))
    for row, head in heads_where(heads.slow == 0):
        kept = heads.kept[row, head, : kept_count(heads, row, head, policy)]
        recent = positions_from(rows, row, int(heads.recent_start[row, head]))
        keys = _subset(attention.keys, heads.packed_keys, row, head, kept, recent)
        values = _subset(attention.values, heads.packed_values, row, head, kept, recent)
        logits = query[row, head].float() @ keys.T * attention.scale
        if attention.bias is not None:
            logits += torch.cat([attention.bias[row, kept], attention.bias[row, recent]])
        weights = logits.softmax(-1)
        partials.outputs[row * head_count + head] = weights @ values
        partials.far[row * head_count + head] = weights[:, policy.sink : len(kept)].sum(-1)


def guard(query: Tensor, output: Tensor, rows: Rows, heads: Heads, partials: Partials, policy: Policy) -> None:
    """Write the fast results to `output` [B, H * G, 1, D], and flag as slow the heads that a guard distrusts."""
    batch, head_count, _ = heads.far.shape
    output.copy_(partials.outputs[: batch * head_count].view_as(output))
    tripped = heads.forced != 0
    if policy.far_limit is not None:
        far = partials.far[: batch * head_count].view_as(heads.far)
        tripped |= ((far - heads.far).abs() > policy.far_limit).any(-1)
    heads.slow.masked_fill_(tripped, 1)
    if policy.drift_limit is not None:
        check_drift(query, rows, heads, policy)


def _subset(cache: Tensor, packed: Tensor | None, row: int, head: int, kept: Tensor, recent: slice | Tensor) -> Tensor:
    older = cache[row, head].index_select(0, kept) if packed is None else packed[row, head, : len(kept)]
    return torch.cat([older, cache[row, head, recent]]).float()
