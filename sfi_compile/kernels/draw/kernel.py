from typing import NamedTuple

import triton
import triton.language as tl

from sfi_compile.kernels import draw as constants
from sfi_compile.kernels.attention import LOWEST_LOGIT
from sfi_compile.kernels.chunks import Work, head_at, line, work_of
from sfi_compile.kernels.step import Heads, Ranking, Step

_STRATUM = tl.constexpr(constants.STRATUM)
_GRANULE = tl.constexpr(constants.GRANULE)
_ROUNDS = tl.constexpr(constants.LEVELLING_ROUNDS)
_FLOOR = tl.constexpr(constants.WEIGHT_FLOOR)
_CERTAIN = tl.constexpr(constants.CERTAIN)
_SLACK = tl.constexpr(constants.SLACK)
_FIRST_MIXER, _SECOND_MIXER = map(tl.constexpr, constants.MIXERS)
_LOWEST_LOGIT = tl.constexpr(LOWEST_LOGIT)


class Stratum(NamedTuple):
    number: tl.tensor
    count: tl.tensor  # of its head's strata
    start: tl.tensor  # the rank of the head's first candidate
    stop: tl.tensor


@triton.jit
def stratum_of(number: tl.tensor, start: tl.tensor, stop: tl.tensor) -> Stratum:
    return Stratum(number, tl.cdiv(stop, _STRATUM), start, stop)


@triton.jit
def ranks_at(stratum: Stratum, places: tl.tensor) -> tl.tensor:
    return (places // _GRANULE * stratum.count + stratum.number) * _GRANULE + places % _GRANULE


@triton.jit
def is_candidate(stratum: Stratum, ranks: tl.tensor) -> tl.tensor:
    return (ranks >= stratum.start) & (ranks < stratum.stop)


@triton.jit
def _mixed(bits: tl.tensor, part: tl.tensor) -> tl.tensor:
    bits = (bits ^ part.to(tl.uint32)) * _FIRST_MIXER
    bits = (bits ^ (bits >> 15)) * _SECOND_MIXER
    return bits ^ (bits >> 15)


@triton.jit
def draw_stratum(
    stratum: Stratum, log_weights: tl.tensor, heads: Heads, own: tl.tensor, selected: tl.tensor, seed: tl.tuple
) -> tl.tuple:
    """`seed` is the row's length and the head's number. Returns where in `kept` its places start, and their count."""
    first = stratum.number.to(tl.int64) * selected // stratum.count
    draws = ((stratum.number + 1).to(tl.int64) * selected // stratum.count - first).to(tl.int32)
    first += own * heads.width + stratum.start
    ranks = ranks_at(stratum, tl.arange(0, _STRATUM))
    live, weights = is_candidate(stratum, ranks), tl.exp(log_weights)
    weights = tl.where(live, tl.where(weights > _FLOOR, weights, _FLOOR), 0.0)

    budget = tl.maximum(draws - _SLACK, 0.0)
    factor = budget / tl.maximum(tl.sum(weights), _FLOOR)
    for _ in tl.static_range(_ROUNDS):
        is_certain = weights * factor >= 1
        rest, certain = tl.split(tl.sum(tl.join(tl.where(is_certain, 0.0, weights), is_certain.to(tl.float32)), 0))
        factor = (budget - certain) / tl.maximum(rest, _FLOOR)
    chances = tl.where(live, tl.minimum(tl.maximum(weights * factor * _CERTAIN, 1.0), _CERTAIN), 0.0).to(tl.int32)

    start = (_mixed(_mixed(_mixed(tl.zeros([], tl.uint32), seed[0]), seed[1]), stratum.number) % _CERTAIN).to(tl.int32)
    ends = (tl.cumsum(chances, 0) + start).to(tl.uint32)
    places = (ends // _CERTAIN).to(tl.int32) - 1
    is_drawn = ((ends % _CERTAIN).to(tl.int32) < chances) & (places < draws)
    tl.store(heads.kept + first + places, ranks, is_drawn)
    tl.store(heads.boosts + first + places, -tl.log(chances.to(tl.float32) / _CERTAIN), is_drawn)
    for filled in range((tl.sum(chances) + start) // _CERTAIN, draws, 128):
        spare = filled + tl.arange(0, 128)
        tl.store(heads.kept + first + spare, 0, spare < draws)
        tl.store(heads.boosts + first + spare, _LOWEST_LOGIT, spare < draws)
    return first, draws


@triton.jit
def _draw(work: Work, heads: Heads) -> None:
    head = head_at(work, tl.program_id(0))
    stratum = stratum_of(tl.program_id(1), head.start, head.start + head.count)
    if (head.is_slow == 0) | (head.count <= work.selected) | (stratum.number >= stratum.count):
        return
    ranks = ranks_at(stratum, tl.arange(0, _STRATUM))
    scores = tl.load(line(work.scores, work, head) + ranks - head.start, is_candidate(stratum, ranks), float("-inf"))
    seed = tl.load(work.lengths + head.index // work.H), head.index % work.H
    draw_stratum(stratum, scores - tl.max(scores), heads, head.own, work.selected, seed)


def draw(step: Step, ranking: Ranking) -> None:
    work, (head_count, _) = work_of(step, ranking)
    _draw[(head_count, triton.cdiv(ranking.capacity, constants.STRATUM))](work, step.heads)
