import math

import torch
from torch import Tensor

from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.attention.twin import with_terms
from sfi_compile.kernels.scan import LOG2_WEIGHTS, TEMPERING
from sfi_compile.kernels.sketch import Aim
from sfi_compile.kernels.sketch.twin import stored
from sfi_compile.kernels.step import BLOCK, Evidence, Step


def scan(attention: Attention, step: Step, aim: Aim, evidence: Evidence | None) -> None:
    """With no `evidence`, it fills `aim.weights`."""
    for row, _, head in step.slow_heads():
        candidates, probed = step.candidates(row), aim.terms[row, head, 2:]
        logits = _estimates(attention, step, aim, row, head)
        if evidence is not None:
            targets = step.part_of(evidence.logits[head], row)
            targets[:, : candidates.start], targets[:, candidates] = -math.inf, logits
            evidence.log_sums[row, head] = logits.logsumexp(1).logaddexp(probed[0])
            continue
        log2_weights = TEMPERING / math.log(2) * (logits - probed.logsumexp(0)[:, None]).amax(0)
        weights = log2_weights.nan_to_num(-math.inf).clamp(*LOG2_WEIGHTS).exp2()
        step.part_of(aim.weights[head], row).zero_()[candidates] = weights.view(torch.int32) >> 16


def _estimates(attention: Attention, step: Step, aim: Aim, row: int, head: int) -> Tensor:
    """[G, candidates]."""
    candidates, bits = step.candidates(row), step.policy.bits
    codes, scales, _ = stored(attention.view, row, head, candidates)
    levels = torch.cat([*(codes >> shift & 2**bits - 1 for shift in range(0, 8 - bits, bits)), codes >> 8 - bits], 1)
    unit, shift = aim.terms[row, head, :2, :, None]
    blocks = int(step.offsets[row]) + torch.arange(candidates.start, candidates.stop, device=codes.device) // BLOCK
    logits = (aim.query[row, head].float() @ levels.float().T * unit + shift) * scales.T + aim.offsets[head, blocks].T
    return with_terms(attention, row, head, logits, step.batch.positions_of(row, candidates))
