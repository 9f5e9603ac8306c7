"""The systematic draw of one stratum, which runs within attention's launch."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from sfi_compile.kernels.attention import LOWEST_LOGIT
from sfi_compile.kernels.common.ptx import LN_2, ceiling, log2, scatter
from sfi_compile.kernels.sampled import Scratch, constants

_STRATUM = tl.constexpr(constants.STRATUM)
_STEADY_STRATA = tl.constexpr(constants.STEADY_STRATA)
_SHORT_ROW, _SHORT_DRAWS = map(tl.constexpr, (constants.SHORT_ROW, constants.SHORT_DRAWS))
_GRANULE = tl.constexpr(constants.GRANULE)
_PER_THREAD = tl.constexpr(constants.PER_THREAD)
_ROUNDS = tl.constexpr(constants.LEVELLING_ROUNDS)
_RANGE = tl.constexpr(constants.LEVELLING_RANGE)
_LN_CERTAIN = tl.constexpr(math.log(constants.CERTAIN))
_FLOOR = tl.constexpr(constants.WEIGHT_FLOOR)
_CERTAIN = tl.constexpr(constants.CERTAIN)
_SLACK = tl.constexpr(constants.SLACK)
_FIRST_MIXER, _SECOND_MIXER = map(tl.constexpr, constants.MIXERS)
_LOWEST_LOGIT = tl.constexpr(LOWEST_LOGIT)


class Stratum(NamedTuple):
    number: tl.tensor
    count: tl.tensor  # of its head's strata
    first: tl.tensor  # of its places in `Scratch.drawn`
    draws: tl.tensor
    start: tl.tensor  # of its running sum of chances


@triton.jit
def _mixed(bits: tl.tensor, part: tl.tensor) -> tl.tensor:
    bits = (bits ^ part.to(tl.uint32)) * _FIRST_MIXER
    bits = (bits ^ (bits >> 15)) * _SECOND_MIXER
    return bits ^ (bits >> 15)


@triton.jit
def draws_count(stop: tl.tensor, selected: tl.tensor) -> tl.tensor:
    rate = tl.minimum(tl.cdiv(selected, _STEADY_STRATA), _STRATUM // 2)
    return tl.maximum(selected, rate * tl.cdiv(stop, _STRATUM))


@triton.jit
def strata_count(stop: tl.tensor, selected: tl.tensor, MOST_DRAWS: tl.constexpr) -> tl.tensor:
    draws = draws_count(stop, selected)
    for_draws = tl.where(stop <= _SHORT_ROW, tl.cdiv(draws, _SHORT_DRAWS), tl.cdiv(draws, MOST_DRAWS))
    return tl.maximum(tl.maximum(tl.cdiv(stop, _STRATUM), for_draws), 1)


@triton.jit
def stratum_of(
    number: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    selected: tl.tensor,
    length: tl.tensor,
    MOST_DRAWS: tl.constexpr,
) -> Stratum:
    """That stratum of a head whose draws start at place `first`."""
    count, draws = strata_count(stop, selected, MOST_DRAWS), draws_count(stop, selected)
    share = draws // count
    extra = draws - share * count
    start = (_mixed(_mixed(tl.zeros([], tl.uint32), length), number) % _CERTAIN).to(tl.int32)
    return Stratum(number, count, first + (number * share + tl.minimum(number, extra)), share + (number < extra), start)


@triton.jit
def _logical_at(stratum: Stratum, entries: tl.tensor) -> tl.tensor:
    return (entries // _GRANULE * stratum.count + stratum.number) * _GRANULE + entries % _GRANULE


@triton.jit
def positions_in(stratum: Stratum, ENTRIES: tl.constexpr) -> tl.tuple:
    """Each thread's first logical position, and all of them. The first is a product, to show Triton its alignment."""
    firsts = (
        _logical_at(stratum, tl.arange(0, ENTRIES // _PER_THREAD)[:, None] * _PER_THREAD) // _PER_THREAD * _PER_THREAD
    )
    return firsts, firsts + tl.arange(0, _PER_THREAD)[None, :]


@triton.jit
def draw_stratum(
    stratum: Stratum,
    weights: tl.tensor,
    most_factor: tl.tensor,
    scratch: Scratch,
    BOUND: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Fills its places in the scratch, and returns how many to read. `weights` are those of `positions_in`."""
    UNITS: tl.constexpr = _RANGE // (BOUND * BOUND)
    budget = tl.maximum(stratum.draws - _SLACK, 0.0)
    factor = budget / tl.maximum(tl.sum(tl.sum(weights, 1), 0), _FLOOR)
    for _ in tl.range(_ROUNDS):
        # A certain one counts for more than all others together, so one sum gives both their number and the rest.
        chances = weights * factor
        both = tl.sum(ceiling(tl.sum(tl.where(chances >= 1, 2.0 * BOUND, chances), 1) * UNITS, PTX), 0).to(tl.uint32)
        certain, rest = both // (2 * BOUND * UNITS), both % (2 * BOUND * UNITS)
        factor = tl.minimum(factor * (tl.maximum(budget - certain, 0.0) * UNITS / tl.maximum(rest, 1)), 1 / _FLOOR)
    shares = ceiling(tl.minimum(weights * (tl.minimum(factor, most_factor) * _CERTAIN), _CERTAIN), PTX)
    by_thread = tl.sum(shares, 1)
    ends = tl.cumsum(shares, 1) + (tl.cumsum(by_thread, 0) - by_thread + stratum.start)[:, None]

    # Places count from 1 here.
    kept = scratch.drawn + (stratum.first - 1)
    log_weights = scratch.log_weights + (stratum.first - 1)
    places = ends.to(tl.uint32) // _CERTAIN
    is_drawn = ((ends & (_CERTAIN - 1)) < shares) & (ends < (stratum.draws + 1) * _CERTAIN)
    _, logical = positions_in(stratum, weights.shape[0] * _PER_THREAD)
    scatter(kept + places, logical, is_drawn, PTX)
    scatter(log_weights + places, log2(shares.to(tl.float32), PTX) * -LN_2 + _LN_CERTAIN, is_drawn, PTX)
    spare = tl.arange(0, BOUND) + 1
    drawn = (tl.sum(by_thread, 0) + stratum.start) // _CERTAIN
    is_spare = (spare > drawn) & (spare <= stratum.draws)
    tl.store(kept + spare, 0, is_spare)
    tl.store(log_weights + spare, _LOWEST_LOGIT, is_spare)
    return tl.minimum(tl.where(factor > most_factor, tl.maximum(drawn, 1), stratum.draws), stratum.draws)
