import math

import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_compile.kernels import draw as constants
from sfi_compile.kernels.attention import LOWEST_LOGIT
from sfi_compile.kernels.draw import CERTAIN, GRANULE, STRATUM
from sfi_compile.kernels.step import Ranking, Step


def draw(step: Step, ranking: Ranking) -> None:
    """Draw each slow head's candidates in proportion to the exponentials of their scores."""
    for row, slot, head in step.slow_heads():
        candidates = step.candidates(row)
        if (count := candidates.stop - candidates.start) > step.policy.selected:
            scores = by_stratum(step.part_of(ranking.scores[head], row)[:count], candidates)
            draw_strata(step, row, slot, head, scores - scores.amax(-1, keepdim=True))


def by_stratum(by_candidate: Tensor, candidates: slice, other: float = -math.inf) -> Tensor:
    """[..., strata, STRATUM], with `other` where there is no candidate."""
    strata = math.ceil(candidates.stop / STRATUM)
    by_rank = F.pad(by_candidate, (candidates.start, strata * STRATUM - candidates.stop), value=other)
    return by_rank.unflatten(-1, (-1, strata, GRANULE)).transpose(-3, -2).flatten(-2)


def draw_strata(step: Step, row: int, slot: int, head: int, log_weights: Tensor) -> None:
    """Fill the head's `kept` and `boosts` from `log_weights` [strata, STRATUM], which are at most 0.

    A place that no draw fills gets a boost that leaves it no weight.
    """
    assert step.heads.boosts is not None
    candidates, selected, device = step.candidates(row), step.policy.selected, log_weights.device
    ranks = by_stratum(torch.arange(candidates.start, candidates.stop, device=device), candidates, -1)
    strata = torch.arange(len(ranks) + 1, device=device)[:, None]
    firsts = strata * selected // len(ranks)
    draws = firsts.diff(dim=0)
    chances = _chances(log_weights.exp().nan_to_num().clamp(min=constants.WEIGHT_FLOOR) * (ranks >= 0), draws)
    ends = chances.cumsum(1) + _start(int(step.batch.lengths[row]), head, strata[:-1])
    places = ends // CERTAIN - 1
    is_drawn = (ends % CERTAIN < chances) & (places < draws)
    kept, boosts = (each[slot, head, candidates.start :][:selected] for each in (step.heads.kept, step.heads.boosts))
    places = (firsts[:-1] + places)[is_drawn]
    kept.zero_()[places] = ranks[is_drawn].int()
    boosts.fill_(LOWEST_LOGIT)[places] = (CERTAIN / chances[is_drawn]).log()


def _chances(weights: Tensor, draws: Tensor) -> Tensor:
    """min(1, weight · factor), in units of 1 / CERTAIN. Each round hands on the draws that certain ones cannot use."""
    budget = (draws - constants.SLACK).clamp(min=0)
    factor = budget / weights.sum(1, keepdim=True).clamp(min=constants.WEIGHT_FLOOR)
    for _ in range(constants.LEVELLING_ROUNDS):
        is_certain = weights * factor >= 1
        rest = weights.masked_fill(is_certain, 0).sum(1, keepdim=True).clamp(min=constants.WEIGHT_FLOOR)
        factor = (budget - is_certain.sum(1, keepdim=True)) / rest
    return (weights * factor * CERTAIN).clamp(1, CERTAIN).long() * (weights > 0)


def _start(length: int, head: int, strata: Tensor) -> Tensor:
    """A hash, uniform below CERTAIN."""
    mixed = torch.zeros_like(strata)
    for part in (length, head, strata):
        mixed = mixed ^ part
        for mixer in constants.MIXERS:
            mixed = mixed * mixer % 2**32
            mixed ^= mixed >> 15
    return mixed % CERTAIN
