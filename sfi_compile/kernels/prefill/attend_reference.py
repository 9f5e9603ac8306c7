import math

import torch
from torch import Tensor

from sfi_compile.kernels.attention import Attention, output_of
from sfi_compile.kernels.common.addressing_reference import KEYS, VALUES
from sfi_compile.kernels.prefill import Chunks, Sample
from sfi_compile.kernels.prefill.addressing_reference import logits_of, read_slots, slots_of, with_sinks


def attend_chunks(attention: Attention, chunks: Chunks, sample: Sample | None) -> Tensor:
    """Attention for a query [1, H * G, width, D]. There is a `sample` if any chunk is sampled."""
    view, output = attention.view, output_of(attention)
    query = attention.query[0].unflatten(0, (-1, attention.group))
    for chunk in range(chunks.total):
        own = chunks.queries(chunk)
        near = torch.arange(chunks.far(chunk), chunks.start + own.stop, device=query.device)
        slots, count = slots_of(view, chunks.row, near).expand(len(query), -1), 0
        if sample is not None and chunk < chunks.sampled:
            count = int(sample.counts[:, chunk].max())
            is_drawn = torch.arange(count, device=query.device) < sample.counts[:, chunk, None]
            slots = torch.cat([sample.slots[:, chunk, :count].where(is_drawn, slots[:, :1]), slots], 1)
            log_weights = sample.log_weights[:, chunk, :count].where(is_drawn, -torch.inf) * math.log(2)
        logits = logits_of(attention, query[:, :, own.start : own.stop], read_slots(view, KEYS, chunks.row, slots))
        logits[..., count:].masked_fill_(near > near[-len(own) :, None], -torch.inf)
        if count:
            logits[..., :count] += log_weights[:, None, None]
        weights = logits.sub_(with_sinks(attention, logits.logsumexp(3, keepdim=True))).exp_().flatten(1, 2)
        weighted = weights @ read_slots(view, VALUES, chunks.row, slots)
        output[0, :, own.start : own.stop] = weighted.unflatten(1, (-1, len(own))).flatten(0, 1)
    return output
