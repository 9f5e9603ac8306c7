import math

import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_compile.kernels import draw as constants
from sfi_compile.kernels.attention import LOWEST_LOGIT
from sfi_compile.kernels.cohorts import Cohort, cohorts_of
from sfi_compile.kernels.draw import CERTAIN, DRAW_BOUND, GRANULE, draws_for, strata_for
from sfi_compile.kernels.scan import most_factor
from sfi_compile.kernels.sketch import Aim
from sfi_compile.kernels.step import Ranking, Step


def draw(step: Step, ranking: Ranking) -> None:
    """Draw each slow head's candidates in proportion to the exponentials of their scores."""
    for cohort in cohorts_of(step):
        if (count := cohort.candidates.stop - cohort.candidates.start) > step.policy.selected:
            by_candidate = cohort.part_of(ranking.scores, slice(0, count))
            scores = _by_stratum(step, cohort, by_candidate, -math.inf)
            weights = (scores - scores.amax(-1, keepdim=True)).exp().nan_to_num().clamp(min=constants.WEIGHT_FLOOR)
            _draw_strata(step, cohort, weights * _by_stratum(step, cohort, torch.ones_like(by_candidate[:1]), 0))


def draw_weighed(step: Step, aim: Aim) -> None:
    """The same by the weights that a scan left."""
    for cohort in cohorts_of(step):
        halves = cohort.part_of(aim.weights, cohort.candidates)
        weights = _by_stratum(step, cohort, (halves.int() << 16).view(torch.float32), 0)
        aim.reads.sub_(_draw_strata(step, cohort, weights, most_factor(step.policy.tolerance)))


def _by_stratum(step: Step, cohort: Cohort, by_candidate: Tensor, other: float) -> Tensor:
    """[n, strata, entries], with `other` where there is no candidate."""
    candidates = cohort.candidates
    strata = strata_for(candidates.stop, step.policy.selected)
    by_rank = F.pad(by_candidate, (candidates.start, -candidates.stop % (strata * GRANULE)), value=other)
    return by_rank.unflatten(1, (-1, strata, GRANULE)).transpose(1, 2).flatten(2)


def _draw_strata(step: Step, cohort: Cohort, weights: Tensor, most: float = math.inf) -> Tensor:
    """Fill the heads' `kept` and `boosts`. A place that no draw fills gets rank 0, and no weight.

    Returns how many places need not be read, since their strata's factors were cut to `most`.
    """
    assert step.heads.boosts is not None
    (count, strata, _), start = weights.shape, cohort.candidates.start
    selected = draws_for(cohort.candidates.stop, step.policy.selected)
    draws = torch.tensor([[selected // strata + (each < selected % strata)] for each in range(strata)]).to(cohort.rows)
    factors = _factors(weights, draws)
    chances = (weights * factors.clamp(max=most)).clamp_(max=1).mul_(CERTAIN).ceil_().long()
    ends = chances.cumsum(2) + cohort.rows.new_tensor([[_start(cohort.length, each)] for each in range(strata)])
    # Each draw is the entry at which the running sum passes another whole number.
    numbers = torch.arange(1, -(-selected // strata) + 1, device=weights.device)
    entries = torch.searchsorted(ends, (numbers * CERTAIN).expand(count, strata, -1).contiguous())
    is_spare, is_place = entries == ends.shape[2], numbers <= draws
    ranks = (
        entries // GRANULE * strata + torch.arange(strata, device=ends.device)[:, None]
    ) * GRANULE + entries % GRANULE
    boosts = (CERTAIN / chances.gather(2, entries.masked_fill(is_spare, 0))).log_()
    own = cohort.slots, cohort.heads, slice(start, start + selected)
    step.heads.kept[own] = ranks.masked_fill_(is_spare, 0)[:, is_place].int()
    step.heads.boosts[own] = boosts.masked_fill_(is_spare, LOWEST_LOGIT)[:, is_place]
    return (is_spare & is_place & (numbers > 1) & (factors > most)).sum()


def _factors(weights: Tensor, draws: Tensor) -> Tensor:
    """A chance is min(1, weight · factor). Each round hands on the draws that certain ones cannot use."""
    budget = (draws - constants.SLACK).clamp(min=0)
    factor = budget / weights.sum(-1, keepdim=True).clamp(min=constants.WEIGHT_FLOOR)
    for _ in range(constants.LEVELLING_ROUNDS):
        chances = (weights * factor).unflatten(-1, (-1, constants.PIECE))
        pieces = chances.masked_fill_(chances >= 1, 2 * DRAW_BOUND).sum(-1)
        both = (pieces * constants.LEVELLING_UNITS).ceil().long().sum(-1, keepdim=True)
        certain, rest = (
            both // (2 * DRAW_BOUND * constants.LEVELLING_UNITS),
            both % (2 * DRAW_BOUND * constants.LEVELLING_UNITS),
        )
        left = (budget - certain).clamp(min=0)
        factor = (factor * (left * constants.LEVELLING_UNITS / rest.clamp(min=1))).clamp(max=1 / constants.WEIGHT_FLOOR)
    return factor


def _start(length: int, stratum: int) -> int:
    """A hash, uniform below CERTAIN. Heads share it, since their numbers depend on how a model is split up."""
    mixed = 0
    for part in (length, stratum):
        mixed ^= part
        for mixer in constants.MIXERS:
            mixed = mixed * mixer % 2**32
            mixed ^= mixed >> 15
    return mixed % CERTAIN
