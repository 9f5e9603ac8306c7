import math

import torch
from torch import Tensor

from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.common.addressing_reference import KEYS
from sfi_compile.kernels.prefill import Chunks, constants
from sfi_compile.kernels.prefill.addressing_reference import golden, hashed, logits_of, read_slots, slots_of, with_sinks
from sfi_compile.kernels.prefill.constants import EXACT_FIRST, RUN, THINNING_BITS


def probe(attention: Attention, chunks: Chunks, sink: int) -> Tensor:
    """Each half's √m of each far key, [H, sampled, 2, room] in bfloat16. Nothing may be read past a chunk's own."""
    view, device = attention.view, attention.query.device
    query, positions = (
        attention.query[0].unflatten(0, (-1, attention.group)),
        torch.arange(chunks.start + chunks.width, device=device),
    )
    keys = read_slots(view, KEYS, chunks.row, slots_of(view, chunks.row, positions))
    members, runs = (
        torch.arange(attention.group, device=device)[:, None],
        torch.arange(0, constants.CHUNK, RUN, device=device),
    )
    shares = query.new_zeros(len(query), chunks.sampled, 2, chunks.room, dtype=torch.bfloat16)
    for chunk in range(chunks.sampled):
        own, far = chunks.queries(chunk), chunks.far(chunk)
        places = runs + hashed(chunks.start + own.start + runs, chunks.layer, members) % RUN
        tokens, seen = own.start + places * len(own) // constants.CHUNK, positions[: chunks.start + own.stop]
        logits = logits_of(attention, query[:, members, tokens], keys[:, : len(seen)])
        logits.masked_fill_(seen > chunks.start + tokens[..., None], -torch.inf)
        log_sums = with_sinks(attention, (logits + _log_counts(seen, far)).logsumexp(3, keepdim=True))
        by_half = (logits[..., sink:far] - log_sums).unflatten(2, (-1, 2)).flatten(1, 2)
        # A denominator that has missed a peak can be far too small.
        squares = by_half.mul_(2).exp_().sum(1).clamp_(max=1)
        shares[:, chunk, :, sink:far] = (squares / by_half.shape[1]).sqrt_()
    return shares


def _log_counts(positions: Tensor, far: int) -> Tensor:
    """The logarithm of how many keys each stands for in a denominator."""
    numbers = torch.arange(max(far - EXACT_FIRST, 0) >> THINNING_BITS, device=positions.device)
    log_counts = torch.zeros_like(positions, dtype=torch.float32)
    thinned = log_counts[EXACT_FIRST : EXACT_FIRST + (len(numbers) << THINNING_BITS)].fill_(-torch.inf)
    thinned[(numbers << THINNING_BITS) + (golden(numbers) >> 32 - THINNING_BITS)] = THINNING_BITS * math.log(2)
    return log_counts
