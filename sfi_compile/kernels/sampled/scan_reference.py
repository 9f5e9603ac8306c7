import math

import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.attention.decode_reference import with_terms
from sfi_compile.kernels.common.addressing_reference import address, gather
from sfi_compile.kernels.common.step import BLOCK, round_up
from sfi_compile.kernels.sampled import SampledStep
from sfi_compile.kernels.sampled.constants import BITS, LOG2_WEIGHTS, TEMPERING


def scan(attention: Attention, step: SampledStep) -> None:
    """Leaves a weight for each of a fast row's candidates, and 0 for its other positions."""
    for row in step.selecting_rows():
        log_sums = step.scratch.terms[row, :, 2:].logsumexp(1)
        log2_weights = estimates(attention, step, row).sub_(log_sums[..., None]).amax(1).mul_(TEMPERING / math.log(2))
        weights = log2_weights.nan_to_num_(-math.inf).clamp_(*LOG2_WEIGHTS).exp2_()
        halves = F.pad(weights.view(torch.int32) >> 16, (step.budget.sink, step.budget.recent))
        step.part_of(step.scratch.weights, row).copy_(halves)


def estimates(attention: Attention, step: SampledStep, row: int) -> Tensor:
    """The logits [H, lines, candidates] that the sketch gives."""
    sketch, scratch, candidates = attention.view.sketch, step.scratch, step.candidates(row)
    assert sketch is not None
    logical = torch.arange(round_up(candidates.stop, BLOCK), device=scratch.terms.device)
    where = address(attention.view, row, logical)
    codes, planes = gather(sketch.codes, where), scratch.query[row].float().chunk(8 // BITS, 2)
    logits = planes[-1] @ (codes >> 8 - BITS).float().mT
    for shift, plane in zip(range(0, 8 - BITS, BITS), planes, strict=False):
        logits.baddbmm_(plane / 2**shift, (codes & 2**BITS - 1 << shift).float().mT)
    scales = (gather(sketch.scales, where).int() << 16).view(torch.float32)
    logits.mul_(scratch.terms[row, :, 0, :, None]).add_(scratch.terms[row, :, 1, :, None]).mul_(scales.mT)
    centres = scratch.offsets.narrow(1, int(step.offsets[row]), len(logical) // BLOCK)
    logits.unflatten(2, (-1, BLOCK)).add_(centres.mT[..., None])
    return with_terms(attention, row, logits[..., candidates], step.batch.positions_of(row, logical[candidates]))
