import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_compile import selectors
from sfi_compile.kernels.cohorts import cohorts_of
from sfi_compile.kernels.step import Evidence, Ranking, Step
from sfi_compile.selectors import NORM_FLOOR, LookaheadSelector, PaperSelector


def lookahead_scores(selector: LookaheadSelector, step: Step, evidence: Evidence, ranking: Ranking) -> None:
    for cohort in cohorts_of(step):
        logits = cohort.part_of(evidence.logits, cohort.candidates)
        mass = logits.sub_(evidence.log_sums[cohort.rows, cohort.heads, :, None]).logsumexp(1)
        # The ramp reaches thousands in a long context, which would cost float32 its last digits.
        ramp = selector.decay * torch.arange(mass.shape[1], dtype=torch.float64)
        inherited = (mass.cpu() + ramp).cummax(1).values - ramp - selector.penalty
        distance = step.policy.recent + torch.arange(mass.shape[1], device=mass.device).flip(0)
        cohort.put(ranking.scores, mass.maximum(inherited.to(mass)) - selector.recency * distance.log())


def paper_scores(selector: PaperSelector, step: Step, evidence: Evidence, ranking: Ranking) -> None:
    assert evidence.key_norms is not None
    for row, flags in enumerate(step.slow):
        slow, candidates = torch.nonzero(flags).flatten(), step.candidates(row)
        count = candidates.stop - candidates.start
        if len(slow) == 0 or count == 0:
            continue
        attention = step.part_of(evidence.logits, row)[slow, :, candidates].log_softmax(-1)
        observed = _normalised((selector.alpha * attention).exp().mean(1) ** (1 / selector.alpha))
        prior = _prior(step.part_of(evidence.key_norms, row)[slow, candidates])

        gap = observed - prior
        weight = (observed * gap).sum(-1, keepdim=True) / gap.square().sum(-1, keepdim=True).clamp(min=NORM_FLOOR)
        weight = weight.clamp(0, selector.lambda_clip)
        scores = ((1 - weight) * observed + weight * prior).clamp(min=selectors.MIX_FLOOR).log()

        nearby_best = F.max_pool1d(scores, 2 * selectors.NMS_RADIUS + 1, stride=1, padding=selectors.NMS_RADIUS)
        scores -= selector.alpha_soft * (nearby_best - scores)
        scores += selector.alpha_cross * (scores / selectors.CROSS_HEAD_TEMPERATURE).log_softmax(0)
        step.part_of(ranking.scores, row)[slow, :count] = scores


def _prior(key_norms: Tensor) -> Tensor:
    count = key_norms.shape[-1]
    newness = torch.arange(count, device=key_norms.device) / max(count - 1, 1)
    decay = torch.exp(-selectors.DECAY_RATE * newness**selectors.DECAY_POWER)
    tail = newness.flip(0).clamp(min=NORM_FLOOR) ** selectors.TAIL_POWER
    by_norm = key_norms.clamp(min=NORM_FLOOR) ** selectors.KEY_NORM_POWER
    return _normalised(by_norm * (decay * tail) ** selectors.POSITION_POWER)


def _normalised(weights: Tensor) -> Tensor:
    return weights / weights.sum(-1, keepdim=True).clamp(min=NORM_FLOOR)
