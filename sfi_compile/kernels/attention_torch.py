"""One layer's attention: over sink + selected + recent for fast heads, and over everything for slow ones."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_compile.kernels.buffers import LOWEST_LOGIT, MASKED_BIAS, Attention, Evidence, Heads, Partials, Policy, Rows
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
    """Fill `output` [B, H * G, 1, E]. A row with no valid position gets zeros. A guard may flag more heads."""
    terms = (attention.bias, attention.cap, attention.sink_logits)
    if policy.max_interval == 1 and all(term is None for term in terms):
        _attend_densely(attention, output, rows)
        return
    if evidence is not None and policy.drift_limit is not None:
        check_drift(attention.query, rows, heads, policy)
    output = output[:, :, 0].unflatten(1, (attention.keys.shape[1], -1))
    for row, head in heads_where(heads.slow == 0):
        kept, recent = fast_subset(rows, heads, row, head, policy)
        keys = _subset(attention.keys, heads.packed_keys, row, head, kept, recent)
        weights, _ = _softmax(attention, row, head, _logits(attention, row, head, keys, kept, recent))
        output[row, head] = weights @ _subset(attention.values, heads.packed_values, row, head, kept, recent)
        if policy.far_limit is not None:
            far = weights[:, policy.sink : len(kept)].sum(-1)
            heads.slow[row, head] = ((far - heads.far[row, head]).abs() > policy.far_limit).any()

    for row, head in heads_where(heads.slow):
        valid = positions_from(rows, row, 0)
        keys = attention.keys[row, head, valid].float()
        logits = _logits(attention, row, head, keys, valid)
        weights, log_sums = _softmax(attention, row, head, logits)
        output[row, head] = weights @ attention.values[row, head, valid].float()
        if evidence is not None:
            evidence.logits[row, head, :, : len(keys)] = logits
            evidence.log_sums[row, head] = log_sums
            if evidence.key_norms is not None:
                evidence.key_norms[row, head, : len(keys)] = keys.norm(dim=-1)
            if evidence.sink_logits is not None:
                sinks = attention.sink_logits
                evidence.sink_logits[row, head] = -torch.inf if sinks is None else sinks[row, _members(attention, head)]


def _attend_densely(attention: Attention, output: Tensor, rows: Rows) -> None:
    """The same as head by head, but faster on a CPU."""
    for row in range(len(output)):
        valid = positions_from(rows, row, 0)
        keys, values = (cache[row, None, :, valid].float() for cache in (attention.keys, attention.values))
        query = attention.query[row, None].float()
        output[row] = F.scaled_dot_product_attention(query, keys, values, scale=attention.scale, enable_gqa=True)[0]


def _members(attention: Attention, head: int) -> slice:
    group = attention.query.shape[1] // attention.keys.shape[1]
    return slice(head * group, (head + 1) * group)


def _logits(attention: Attention, row: int, head: int, keys: Tensor, *positions: slice | Tensor) -> Tensor:
    members = _members(attention, head)
    logits = attention.query[row, members, 0].float() @ keys.T * attention.scale
    if attention.cap is not None:
        logits = attention.cap * torch.tanh(logits / attention.cap)
    if attention.bias is None:
        return logits
    bias = attention.bias[row, members] if attention.bias.shape[1] > 1 else attention.bias[row]
    return (logits + torch.cat([bias[:, part] for part in positions], -1)).clamp(min=LOWEST_LOGIT)


def _softmax(attention: Attention, row: int, head: int, logits: Tensor) -> tuple[Tensor, Tensor]:
    """The weights and the log-sums. A query head that may see no position gets weights of 0."""
    count = logits.shape[-1]
    if attention.sink_logits is not None:
        logits = torch.cat([logits, attention.sink_logits[row, _members(attention, head), None].float()], -1)
    weights, log_sums = logits.softmax(-1)[:, :count], logits.logsumexp(-1)
    return weights if attention.bias is None else weights * ~(log_sums <= MASKED_BIAS)[:, None], log_sums


def _subset(cache: Tensor, packed: Tensor | None, row: int, head: int, kept: Tensor, recent: slice | Tensor) -> Tensor:
    if not len(kept):
        return cache[row, head, recent].float()
    older = cache[row, head].index_select(0, kept) if packed is None else packed[row, head, : len(kept)]
    return torch.cat([older, cache[row, head, recent]]).float()
