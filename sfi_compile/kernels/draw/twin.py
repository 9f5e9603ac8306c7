import math

import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_compile.kernels import draw as constants
from sfi_compile.kernels.attention import LOWEST_LOGIT
from sfi_compile.kernels.draw import CERTAIN, DRAW_BOUND, GRANULE, strata_for
from sfi_compile.kernels.sketch import Aim
from sfi_compile.kernels.step import Ranking, Step


def draw(step: Step, ranking: Ranking) -> None:
    """Draw each slow head's candidates in proportion to the exponentials of their scores."""
    for row, slot, head in step.slow_heads():
        candidates = step.candidates(row)
        if (count := candidates.stop - candidates.start) > step.policy.selected:
            scores = _by_stratum(step, row, step.part_of(ranking.scores[head], row)[:count], -math.inf)
            weights = (scores - scores.amax(-1, keepdim=True)).exp().nan_to_num().clamp(min=constants.WEIGHT_FLOOR)
            _draw_strata(step, row, slot, head, weights)


def draw_weighed(step: Step, aim: Aim) -> None:
    """The same by the weights that a scan left."""
    for row, slot, head in step.slow_heads():
        halves = step.part_of(aim.weights[head], row)[step.candidates(row)]
        _draw_strata(step, row, slot, head, _by_stratum(step, row, (halves.int() << 16).view(torch.float32), 0))


def _by_stratum(step: Step, row: int, by_candidate: Tensor, other: float) -> Tensor:
    """A line for each, with `other` where there is no candidate."""
    candidates = step.candidates(row)
    strata = strata_for(candidates.stop, step.policy.selected)
    by_rank = F.pad(by_candidate, (candidates.start, -candidates.stop % (strata * GRANULE)), value=other)
    return by_rank.view(-1, strata, GRANULE).transpose(0, 1).flatten(1)


def _draw_strata(step: Step, row: int, slot: int, head: int, weights: Tensor) -> None:
    """Fill the head's `kept` and `boosts`. A place that no draw fills gets rank 0, and no weight."""
    assert step.heads.boosts is not None
    candidates, selected, device = step.candidates(row), step.policy.selected, weights.device
    ranks = _by_stratum(step, row, torch.arange(candidates.start, candidates.stop, device=device), -1)
    strata = torch.arange(len(ranks) + 1, device=device)[:, None]
    firsts = strata * (selected // len(ranks)) + strata.clamp(max=selected % len(ranks))
    draws = firsts.diff(dim=0)
    chances = _chances(weights * (ranks >= 0), draws)
    ends = chances.cumsum(1) + _start(int(step.batch.lengths[row]), strata[:-1])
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
        chances = (weights * factor).unflatten(1, (-1, constants.PIECE))
        pieces = chances.masked_fill(chances >= 1, 2 * DRAW_BOUND).sum(2)
        both = (pieces * constants.LEVELLING_UNITS).ceil().long().sum(1, keepdim=True)
        certain, rest = (
            both // (2 * DRAW_BOUND * constants.LEVELLING_UNITS),
            both % (2 * DRAW_BOUND * constants.LEVELLING_UNITS),
        )
        left = (budget - certain).clamp(min=0)
        factor = (factor * (left * constants.LEVELLING_UNITS / rest.clamp(min=1))).clamp(max=1 / constants.WEIGHT_FLOOR)
    return ((weights * factor).clamp(max=1) * CERTAIN).ceil().long()


def _start(length: int, strata: Tensor) -> Tensor:
    """A hash, uniform below CERTAIN. Heads share it, since their numbers depend on how a model is split up."""
    mixed = torch.zeros_like(strata)
    for part in (length, strata):
        mixed = mixed ^ part
        for mixer in constants.MIXERS:
            mixed = mixed * mixer % 2**32
            mixed ^= mixed >> 15
    return mixed % CERTAIN
