"""Attention for one token a row, and parts that serve several. Logits are [H, lines, T], at positions [T] or [H, T]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_compile.kernels.attention import LOWEST_LOGIT, Attention, Subset, output_of
from sfi_compile.kernels.common.addressing_reference import KEYS, VALUES, address, read, read_whole
from sfi_compile.kernels.common.step import BLOCK, Batch
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.masks import MASKED_BIAS


def attend(attention: Attention, batch: Batch, subset: Subset | None = None, packed: KVView | None = None) -> Tensor:
    """Attention over each row, or over its subset, whose kept positions `packed` may hold. An empty row gets zeros."""
    output = output_of(attention).zero_()
    is_plain = all(term is None for term in (attention.bias, attention.cap, attention.sink_logits))
    for row in batch.lengths.nonzero()[:, 0].tolist():
        if subset is not None and subset.recent_starts[row]:
            keys, values, positions = _read_subset(attention.view, batch, row, subset, packed)
        else:
            keys, values, positions = read_whole(attention.view, batch, row)
        if is_plain and subset is None:  # a group's queries pose as tokens of one head
            query = queries_of(attention, row).to(keys.dtype)
            result = F.scaled_dot_product_attention(query[None], keys[None], values[None], scale=attention.scale)[0]
        else:
            logits = logits_of(attention, row, keys, positions)
            result = softmax(attention, row, logits) @ values
        output[row, :, 0] = result.flatten(0, 1)
        if subset is not None and subset.selects[row]:
            places = int(subset.offsets[row]) * BLOCK + torch.arange(keys.shape[1], device=keys.device)
            subset.logits[..., places] = logits.float()
            subset.key_norms[:, places] = keys.norm(dim=-1).float()
    return output


def _read_subset(
    view: KVView, batch: Batch, row: int, subset: Subset, packed: KVView | None
) -> tuple[Tensor, Tensor, Tensor]:
    slot, count = int(batch.slots[row]), subset.most_kept
    recent = torch.arange(int(subset.recent_starts[row]), int(batch.lengths[row]), device=view.keys.device)
    kept = subset.kept[slot, :, :count]
    positions = batch.positions_of(row, torch.cat([kept, recent.expand(len(kept), -1)], 1))
    keys, values = (read(view, which, address(view, row, positions)) for which in (KEYS, VALUES))
    if packed is not None:
        keys[:, :count] = packed.keys[slot, :, :count]
        values[:, :count] = packed.values[slot, :, :count]
    return keys, values, positions


def by_group(attention: Attention, by_query_head: Tensor) -> Tensor:
    """The view [B, H, G, ...] of a tensor [B, H * G, ...]."""
    return by_query_head.unflatten(1, (-1, attention.group))


def queries_of(attention: Attention, row: int) -> Tensor:
    return by_group(attention, attention.query)[row].transpose(1, 2).flatten(1, 2)


def logits_of(attention: Attention, row: int, keys: Tensor, positions: Tensor) -> Tensor:
    products = queries_of(attention, row).to(keys.dtype) @ keys.mT
    return with_terms(attention, row, products.mul_(attention.scale), positions)


def capped(attention: Attention, logits: Tensor) -> Tensor:
    return logits if attention.cap is None else attention.cap * torch.tanh(logits / attention.cap)


def with_terms(attention: Attention, row: int, logits: Tensor, positions: Tensor) -> Tensor:
    """The logits, capped and biased."""
    logits = capped(attention, logits)
    if attention.bias is None:
        return logits
    bias = by_group(attention, attention.bias.expand(-1, attention.query.shape[1], -1))[row]
    return (logits + bias.gather(2, positions[..., None, :].long().expand_as(logits))).clamp(min=LOWEST_LOGIT)


def with_sink_logits(attention: Attention, row: int, logits: Tensor) -> Tensor:
    if attention.sink_logits is None:
        return logits
    sinks = by_group(attention, attention.sink_logits)[row].repeat(1, attention.query.shape[2])
    return torch.cat([logits, sinks[..., None].float()], -1)


def softmax(attention: Attention, row: int, logits: Tensor) -> Tensor:
    """The weights of the positions. A query head that may see none gets zeros."""
    terms = with_sink_logits(attention, row, logits)
    weights = terms.softmax(-1)[..., : logits.shape[-1]]
    return weights if attention.bias is None else weights * ~(terms.amax(-1, keepdim=True) <= MASKED_BIAS)
