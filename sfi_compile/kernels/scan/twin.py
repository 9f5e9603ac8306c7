import math

import torch
from torch import Tensor

from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.attention.twin import with_terms
from sfi_compile.kernels.draw.twin import by_stratum, draw_strata
from sfi_compile.kernels.scan import TEMPERING
from sfi_compile.kernels.sketch import Aim
from sfi_compile.kernels.sketch.twin import stored
from sfi_compile.kernels.step import BLOCK, Evidence, Ranking, Step


def scan(attention: Attention, step: Step, aim: Aim, evidence: Evidence | None, ranking: Ranking | None) -> None:
    """With no `evidence`, it draws. `ranking` is the scratch of a kernel that leaves evidence."""
    for row, slot, head in step.slow_heads():
        candidates, anchors = step.candidates(row), aim.terms[row, head, 2]
        logits = _estimates(attention, step, aim, row, head)
        if evidence is not None:
            targets = step.part_of(evidence.logits[head], row)
            targets[:, : candidates.start], targets[:, candidates] = -math.inf, logits
            evidence.log_sums[row, head] = logits.logsumexp(1).logaddexp(anchors)
            continue
        # Each stratum takes the others to hold as much of the softmax as itself.
        logits = by_stratum(logits, candidates)
        log_sums = (logits.logsumexp(2, keepdim=True) + math.log(logits.shape[1])).logaddexp(anchors[:, None, None])
        draw_strata(step, row, slot, head, TEMPERING * (logits - log_sums).amax(0))


def _estimates(attention: Attention, step: Step, aim: Aim, row: int, head: int) -> Tensor:
    """[G, candidates]."""
    candidates, bits = step.candidates(row), step.policy.bits
    codes, scales, _ = stored(attention.view, row, head, candidates)
    levels = torch.cat([codes >> shift & 2**bits - 1 for shift in range(0, 8, bits)], 1)
    unit, shift, _ = aim.terms[row, head, :, :, None]
    blocks = int(step.offsets[row]) + torch.arange(candidates.start, candidates.stop, device=codes.device) // BLOCK
    logits = (aim.query[row, head].float() @ levels.float().T * unit + shift) * scales.T + aim.offsets[head, blocks].T
    return with_terms(attention, row, head, logits, step.batch.positions_of(row, candidates))
