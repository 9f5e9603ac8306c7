"""Reads SDPA's mask of many queries as causal attention with padding, or says why it is not that."""

from typing import NamedTuple

import torch
from torch import Tensor

from sfi_compile.kernels.masks import masked_from
from sfi_compile.runtime.prefill import Span

NOT_CAUSAL = "its mask is not causal with padding: it has a window or a bias, say"
_MOST_ENTRIES = 2**27  # of a mask, at a time


class CausalRow(NamedTuple):
    """One row's valid keys, and the queries that each see one more of them than the query before."""

    span: Span  # in logical positions
    keys: Tensor | slice
    queries: Tensor | slice
    blind: Tensor  # the queries that see no key
    repeating: Tensor  # those that see what the one before does, as padding on the right does


def causal_rows(mask: Tensor | None, is_causal: bool, query: Tensor, length: int) -> list[CausalRow] | str:
    count, _, width, _ = query.shape
    if mask is None and is_causal and width <= length:
        nothing = query.new_zeros(0, dtype=torch.int64)
        return [CausalRow(Span(0, width, width), slice(width), slice(width), nothing, nothing)] * count
    if mask is None or is_causal or mask.shape[-2:] != (width, length) or mask.shape[-3:-2] not in ((), (1,)):
        return NOT_CAUSAL
    rows = [_read(each) for each in mask.reshape(-1, width, length)]
    valid = [each for each in rows if each is not None]
    return valid * (count // len(rows)) if len(valid) == len(rows) else NOT_CAUSAL


def _read(mask: Tensor) -> CausalRow | None:
    valid = _visible(mask[-1])
    keys = valid.nonzero()[:, 0]
    # Were it causal, a query would see all valid keys before the first that it does not see.
    counts, is_odd, ranks = [], valid.new_zeros(()), valid.cumsum(0, dtype=torch.int32).where(valid, len(valid) + 1)
    for part in mask.split(max(_MOST_ENTRIES // mask.shape[1], 1)):
        visible = _visible(part)
        counts.append(visible.sum(1, dtype=torch.int32))
        is_odd |= (visible != (ranks <= counts[-1][:, None])).any()
        if part.is_floating_point():
            is_odd |= ((part != 0) & ~(part <= masked_from(part.dtype))).any()
    seen = torch.cat(counts)
    steps = seen.diff(prepend=(seen[:1] - 1).clamp(min=0))
    if is_odd or ((steps != 0) & (steps != 1)).any():
        return None
    queries, blind, repeating = (each.nonzero()[:, 0] for each in (steps == 1, seen == 0, (steps == 0) & (seen > 0)))
    span = Span(len(keys) - len(queries), len(keys), len(keys))
    return CausalRow(span, _as_slice(keys), _as_slice(queries), blind, repeating)


def _visible(mask: Tensor) -> Tensor:
    return mask == 0 if mask.is_floating_point() else mask


def _as_slice(indices: Tensor) -> Tensor | slice:
    """Adjacent indices as a slice, which copies nothing."""
    first, last = indices[[0, -1]].tolist() if len(indices) else (0, -1)
    return slice(first, last + 1) if last + 1 - first == len(indices) else indices
