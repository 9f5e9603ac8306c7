from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.attention.decode_reference import attend, logits_of, softmax
from sfi_compile.kernels.attention.multi_query_reference import attend_multi_query, seen_among_new
from sfi_compile.kernels.common.addressing_reference import KEYS, VALUES, address, read
from sfi_compile.kernels.low_bit.addressing_reference import read_coded
from sfi_compile.kernels.low_bit.attend_reference import attend_coded
from sfi_compile.kernels.low_bit.encode_reference import encode
from sfi_compile.kernels.sampled import SampledStep
from sfi_compile.kernels.sampled.draw_reference import draw


def attend_sampled(attention: Attention, step: SampledStep) -> Tensor:
    """Attention over sink, a new sample and recent for the fast rows, and over everything for the others.

    On a low-bit cache, it also stores any new K and V, of one token a row.
    """
    view, batch, width = attention.view, step.fed, attention.query.shape[2]
    slow = batch._replace(lengths=batch.lengths * (step.selects == 0))
    if view.codes is not None and attention.new is not None:
        encode(view, attention.new, batch._replace(is_new=None), 1)
    densely = attend_coded if view.codes is not None else attend if batch.queries is None else attend_multi_query
    output = densely(replace(attention, new=None), slow)
    for row in step.selecting_rows():
        drawn, log_weights = draw(step, row)
        everything, candidates = torch.arange(int(batch.lengths[row]), device=drawn.device), step.candidates(row)
        exact = torch.cat([everything[: candidates.start], everything[candidates.stop :]])
        logical = torch.cat([drawn, exact.expand(len(drawn), -1)], 1)
        positions = batch.positions_of(row, logical)
        if view.codes is None:
            keys, values = (read(view, which, address(view, row, positions)) for which in (KEYS, VALUES))
        else:
            keys, values = read_coded(view, batch, row, positions)
        logits = logits_of(attention, row, keys, positions) + F.pad(log_weights, (0, len(exact)))[:, None]
        count = len(everything) - int(step.batch.lengths[row]) + 1
        is_seen = seen_among_new(batch, row, width)[:, :count].repeat_interleave(attention.group, 0)
        logits[..., -count:].masked_fill_(~is_seen, -torch.inf)
        weights = softmax(attention, row, logits)
        output[row] = (weights @ values).unflatten(1, (width, -1)).transpose(1, 2).flatten(0, 1)
    return output
