import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_compile import selectors
from sfi_compile.kernels.attention import Subset
from sfi_compile.kernels.common.step import Step
from sfi_compile.kernels.slow_fast import Ranking
from sfi_compile.selectors import NORM_FLOOR, PaperSelector


def paper_scores(selector: PaperSelector, step: Step, subset: Subset, ranking: Ranking) -> None:
    for row in step.selecting_rows():
        candidates = step.candidates(row)
        count = candidates.stop - candidates.start
        if count == 0:
            continue
        attention = step.part_of(subset.logits, row)[:, :, candidates].log_softmax(-1)
        observed = _normalised((selector.alpha * attention).exp().mean(1) ** (1 / selector.alpha))
        prior = _prior(step.part_of(subset.key_norms, row)[:, candidates])

        gap = observed - prior
        weight = (observed * gap).sum(-1, keepdim=True) / gap.square().sum(-1, keepdim=True).clamp(min=NORM_FLOOR)
        weight = weight.clamp(0, selector.lambda_clip)
        scores = ((1 - weight) * observed + weight * prior).clamp(min=selectors.MIX_FLOOR).log()

        nearby_best = F.max_pool1d(scores, 2 * selectors.NMS_RADIUS + 1, stride=1, padding=selectors.NMS_RADIUS)
        scores -= selector.alpha_soft * (nearby_best - scores)
        scores += selector.alpha_cross * (scores / selectors.CROSS_HEAD_TEMPERATURE).log_softmax(0)
        step.part_of(ranking.scores, row)[:, :count] = scores


def _prior(key_norms: Tensor) -> Tensor:
    count = key_norms.shape[-1]
    newness = torch.arange(count, device=key_norms.device) / max(count - 1, 1)
    decay = torch.exp(-selectors.DECAY_RATE * newness**selectors.DECAY_POWER)
    tail = newness.flip(0).clamp(min=NORM_FLOOR) ** selectors.TAIL_POWER
    by_norm = key_norms.clamp(min=NORM_FLOOR) ** selectors.KEY_NORM_POWER
    return _normalised(by_norm * (decay * tail) ** selectors.POSITION_POWER)


def _normalised(weights: Tensor) -> Tensor:
    return weights / weights.sum(-1, keepdim=True).clamp(min=NORM_FLOOR)
