import math
from typing import NamedTuple

import triton
import triton.language as tl

from sfi_compile.kernels import draw as constants
from sfi_compile.kernels.attention import LOWEST_LOGIT
from sfi_compile.kernels.chunks import Work, head_at, line, work_of
from sfi_compile.kernels.ptx import LN_2, ceiling, has_ptx, log2, scatter
from sfi_compile.kernels.step import Heads, Ranking, Step

_STRATUM = tl.constexpr(constants.STRATUM)
_MOST_DRAWS = tl.constexpr(constants.MOST_DRAWS)
_SHORT_ROW, _SHORT_DRAWS = map(tl.constexpr, (constants.SHORT_ROW, constants.SHORT_DRAWS))
_BOUND = tl.constexpr(constants.DRAW_BOUND)
_GRANULE = tl.constexpr(constants.GRANULE)
_PIECE = tl.constexpr(constants.PIECE)
_ROUNDS = tl.constexpr(constants.LEVELLING_ROUNDS)
_UNITS = tl.constexpr(constants.LEVELLING_UNITS)
_LN_CERTAIN = tl.constexpr(math.log(constants.CERTAIN))
_FLOOR = tl.constexpr(constants.WEIGHT_FLOOR)
_CERTAIN = tl.constexpr(constants.CERTAIN)
_SLACK = tl.constexpr(constants.SLACK)
_FIRST_MIXER, _SECOND_MIXER = map(tl.constexpr, constants.MIXERS)
_LOWEST_LOGIT = tl.constexpr(LOWEST_LOGIT)


class Stratum(NamedTuple):
    number: tl.tensor
    count: tl.tensor  # of its head's strata
    first: tl.tensor  # of its places in `Heads.kept`
    draws: tl.tensor
    start: tl.tensor  # of its running sum of chances


@triton.jit
def _mixed(bits: tl.tensor, part: tl.tensor) -> tl.tensor:
    bits = (bits ^ part.to(tl.uint32)) * _FIRST_MIXER
    bits = (bits ^ (bits >> 15)) * _SECOND_MIXER
    return bits ^ (bits >> 15)


@triton.jit
def draws_count(stop: tl.tensor, selected: tl.tensor) -> tl.tensor:
    return tl.maximum(selected, tl.minimum(selected, 1) * tl.cdiv(stop, _STRATUM))


@triton.jit
def kept_before(recent_starts: tl.tensor, sink: tl.tensor, selected: tl.tensor, heads: Heads) -> tl.tensor:
    return tl.minimum(
        recent_starts, sink + (selected if heads.boosts is None else draws_count(recent_starts, selected))
    )


@triton.jit
def strata_count(stop: tl.tensor, selected: tl.tensor) -> tl.tensor:
    for_draws = tl.where(stop <= _SHORT_ROW, tl.cdiv(selected, _SHORT_DRAWS), tl.cdiv(selected, _MOST_DRAWS))
    return tl.maximum(tl.maximum(tl.cdiv(stop, _STRATUM), for_draws), 1)


@triton.jit
def stratum_of(number: tl.tensor, first: tl.tensor, stop: tl.tensor, selected: tl.tensor, length: tl.tensor) -> Stratum:
    """`first` is the head's first place after sink."""
    count, draws = strata_count(stop, selected), draws_count(stop, selected)
    share = draws // count
    extra = draws - share * count
    start = (_mixed(_mixed(tl.zeros([], tl.uint32), length), number) % _CERTAIN).to(tl.int32)
    return Stratum(number, count, first + (number * share + tl.minimum(number, extra)), share + (number < extra), start)


@triton.jit
def _ranks_at(stratum: Stratum, entries: tl.tensor) -> tl.tensor:
    return (entries // _GRANULE * stratum.count + stratum.number) * _GRANULE + entries % _GRANULE


@triton.jit
def pieces_of(stratum: Stratum, ENTRIES: tl.constexpr) -> tl.tuple:
    """Each one's first rank, and a line of its ranks. The first is a product, so that Triton sees its alignment."""
    firsts = _ranks_at(stratum, tl.arange(0, ENTRIES // _PIECE)[:, None] * _PIECE) // _PIECE * _PIECE
    return firsts, firsts + tl.arange(0, _PIECE)[None, :]


@triton.jit
def draw_stratum(
    stratum: Stratum, weights: tl.tensor, most_factor: tl.tensor, heads: Heads, PTX: tl.constexpr
) -> tl.tensor:
    """Fill its places in `kept` and `boosts`, and return how many to read. `weights` are those of `pieces_of`."""
    budget = tl.maximum(stratum.draws - _SLACK, 0.0)
    factor = budget / tl.maximum(tl.sum(tl.sum(weights, 1), 0), _FLOOR)
    for _ in tl.range(_ROUNDS):
        # A certain one counts for more than all others together, so one sum gives both their number and the rest.
        chances = weights * factor
        both = tl.sum(ceiling(tl.sum(tl.where(chances >= 1, 2.0 * _BOUND, chances), 1) * _UNITS, PTX), 0).to(tl.uint32)
        certain, rest = both // (2 * _BOUND * _UNITS), both % (2 * _BOUND * _UNITS)
        factor = tl.minimum(factor * (tl.maximum(budget - certain, 0.0) * _UNITS / tl.maximum(rest, 1)), 1 / _FLOOR)
    shares = ceiling(tl.minimum(weights * (tl.minimum(factor, most_factor) * _CERTAIN), _CERTAIN), PTX)
    by_piece = tl.sum(shares, 1)
    ends = tl.cumsum(shares, 1) + (tl.cumsum(by_piece, 0) - by_piece + stratum.start)[:, None]

    # Places count from 1 here.
    kept, boosts, places = (
        heads.kept + (stratum.first - 1),
        heads.boosts + (stratum.first - 1),
        ends.to(tl.uint32) // _CERTAIN,
    )
    is_drawn = ((ends & (_CERTAIN - 1)) < shares) & (ends < (stratum.draws + 1) * _CERTAIN)
    _, ranks = pieces_of(stratum, weights.shape[0] * _PIECE)
    scatter(kept + places, ranks, is_drawn, PTX)
    scatter(boosts + places, log2(shares.to(tl.float32), PTX) * -LN_2 + _LN_CERTAIN, is_drawn, PTX)
    spare = tl.arange(0, _BOUND) + 1
    drawn = (tl.sum(by_piece, 0) + stratum.start) // _CERTAIN
    is_spare = (spare > drawn) & (spare <= stratum.draws)
    tl.store(kept + spare, 0, is_spare)
    tl.store(boosts + spare, _LOWEST_LOGIT, is_spare)
    return tl.minimum(tl.where(factor > most_factor, tl.maximum(drawn, 1), stratum.draws), stratum.draws)


@triton.jit
def _draw(work: Work, heads: Heads, PTX: tl.constexpr) -> None:
    head = head_at(work, tl.program_id(0))
    length, stop = tl.load(work.lengths + head.index // work.H), head.start + head.count
    stratum = stratum_of(tl.program_id(1), head.own * heads.width + head.start, stop, work.selected, length)
    if (head.is_slow == 0) | (head.count <= work.selected) | (stratum.number >= stratum.count):
        return
    _, ranks = pieces_of(stratum, _STRATUM)
    live = (ranks >= head.start) & (ranks < stop)
    scores = tl.load(line(work.scores, work, head) + ranks - head.start, live, float("-inf"))
    weights = tl.exp(scores - tl.max(scores))
    weights = tl.where(weights > _FLOOR, weights, _FLOOR)  # NaN too
    draw_stratum(stratum, tl.where(live, weights, 0.0), 1 / _FLOOR, heads, PTX)


def draw(step: Step, ranking: Ranking) -> None:
    work, (head_count, _) = work_of(step, ranking)
    _draw[(head_count, constants.most_strata(ranking.capacity, step.policy.selected))](
        work, step.heads, PTX=has_ptx(step.slow.device)
    )
