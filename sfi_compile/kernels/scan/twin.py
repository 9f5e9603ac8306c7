import math

import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.attention.twin import with_terms
from sfi_compile.kernels.cohorts import Cohort, cohorts_of
from sfi_compile.kernels.scan import LOG2_WEIGHTS, TEMPERING
from sfi_compile.kernels.sketch import Aim
from sfi_compile.kernels.sketch.twin import address_of, block_numbers
from sfi_compile.kernels.step import BLOCK, Evidence, Step, round_up
from sfi_compile.kernels.view.twin import gather


def scan(attention: Attention, step: Step, aim: Aim, evidence: Evidence | None) -> None:
    """With no `evidence`, it fills `aim.weights`."""
    for cohort in cohorts_of(step):
        (start, stop), terms = (cohort.candidates.start, cohort.candidates.stop), aim.terms[cohort.rows, cohort.heads]
        logits = _estimates(attention, step, aim, cohort, terms)
        if evidence is not None:
            cohort.put(evidence.logits, F.pad(logits, (start, 0), value=-math.inf))
            evidence.log_sums[cohort.rows, cohort.heads] = logits.logsumexp(2).logaddexp(terms[:, 2])
            continue
        log2_weights = logits.sub_(terms[:, 2:].logsumexp(1)[..., None]).amax(1).mul_(TEMPERING / math.log(2))
        weights = log2_weights.nan_to_num_(-math.inf).clamp_(*LOG2_WEIGHTS).exp2_()
        cohort.put(aim.weights, F.pad(weights.view(torch.int32) >> 16, (start, cohort.length - stop)))


def _estimates(attention: Attention, step: Step, aim: Aim, cohort: Cohort, terms: Tensor) -> Tensor:
    """[n, G, candidates]."""
    sketch, bits, candidates = attention.view.sketch, step.policy.bits, cohort.candidates
    assert sketch is not None
    ranks = torch.arange(round_up(candidates.stop, BLOCK), device=terms.device)
    where = address_of(attention.view, cohort, ranks)
    codes, planes = gather(sketch.codes, where), aim.query[cohort.rows, cohort.heads].float().chunk(8 // bits, 2)
    logits = planes[-1] @ (codes >> 8 - bits).float().mT
    for shift, plane in zip(range(0, 8 - bits, bits), planes, strict=False):
        logits.baddbmm_(plane / 2**shift, (codes & 2**bits - 1 << shift).float().mT)
    scales = (gather(sketch.scales, where).int() << 16).view(torch.float32)
    logits.mul_(terms[:, 0, :, None]).add_(terms[:, 1, :, None]).mul_(scales.mT)
    logits.unflatten(2, (-1, BLOCK)).add_(aim.offsets[block_numbers(cohort, len(ranks) // BLOCK)].mT[..., None])
    own = cohort.rows[:, None], cohort.heads[:, None]
    return with_terms(attention, *own, logits[..., candidates], step.batch.positions_in(own[0], ranks[candidates]))
