import torch
from torch import Tensor

from sfi_compile.kernels.attention import Attention, Segments, output_of
from sfi_compile.kernels.attention.decode_reference import capped
from sfi_compile.kernels.common.addressing_reference import KEYS, VALUES, address, read


def attend_shared(attention: Attention, segments: Segments) -> Tensor:
    """Attention with no bias over each row's own segment and its prefix. What an ended row gets means nothing."""
    view, heads = attention.view, attention.view.keys.shape[1]
    queries = attention.query[:, :, 0].unflatten(1, (heads, -1)).transpose(0, 1).float() * attention.scale
    outputs = queries.new_zeros(*queries.shape[:3], view.values.shape[3])  # [H, B, G, E]
    log_sums = queries.new_full((*queries.shape[:3], 1), -torch.inf)
    if attention.sink_logits is not None:
        log_sums[..., 0] = attention.sink_logits.unflatten(1, (heads, -1)).transpose(0, 1)
    for rows, count, start, end in zip(*(each.tolist() for each in segments[:4]), strict=True):
        if start >= end:
            continue
        rows, where = rows[:count], address(view, rows[0], torch.arange(start, end, device=queries.device))
        logits = capped(attention, queries[:, rows].flatten(1, 2) @ read(view, KEYS, where).mT)
        own_sums = logits.logsumexp(2, keepdim=True).unflatten(1, (count, -1))
        own = (logits.softmax(2) @ read(view, VALUES, where)).unflatten(1, (count, -1))
        log_sums[:, rows] = log_sums[:, rows].logaddexp(own_sums)
        outputs[:, rows] = outputs[:, rows].lerp(own, (own_sums - log_sums[:, rows]).exp())
    return output_of(attention).copy_(outputs.transpose(0, 1).flatten(1, 2)[:, :, None])
