"""The paper's Selector, whose kernels fill `Ranking.scores` for the selecting rows' candidates."""

import triton
import triton.language as tl

from sfi_compile import selectors
from sfi_compile.kernels.attention import LOWEST_LOGIT, Subset
from sfi_compile.kernels.common.step import Step
from sfi_compile.kernels.slow_fast import PAPER_SUMS, Ranking
from sfi_compile.kernels.slow_fast.chunks import (
    Head,
    Work,
    head_at,
    line,
    load_totals,
    my_chunk,
    roughly_below,
    totals_of,
    work_of,
)
from sfi_compile.selectors import PaperSelector

_SUMS = tl.constexpr(PAPER_SUMS)
_LOWEST_LOGIT = tl.constexpr(LOWEST_LOGIT)
_NORM_FLOOR = tl.constexpr(selectors.NORM_FLOOR)
_MIX_FLOOR = tl.constexpr(selectors.MIX_FLOOR)
_KEY_NORM_POWER = tl.constexpr(selectors.KEY_NORM_POWER)
_DECAY_RATE = tl.constexpr(selectors.DECAY_RATE)
_DECAY_POWER = tl.constexpr(selectors.DECAY_POWER)
_TAIL_POWER = tl.constexpr(selectors.TAIL_POWER)
_POSITION_POWER = tl.constexpr(selectors.POSITION_POWER)
_NMS_RADIUS = tl.constexpr(selectors.NMS_RADIUS)
_TEMPERATURE = tl.constexpr(selectors.CROSS_HEAD_TEMPERATURE)


@triton.jit
def _add_exponential(top: tl.tensor, total: tl.tensor, exponent: tl.tensor) -> tl.tuple:
    """One step of an element-wise log-sum-exp, whose value is `top + log(total)`."""
    new_top = tl.maximum(top, exponent)
    return new_top, total * tl.exp(top - new_top) + tl.exp(exponent - new_top)


@triton.jit
def _log_sum_exp(exponents: tl.tensor) -> tl.tensor:
    top = tl.max(exponents)
    return top + tl.log(tl.sum(tl.exp(exponents - top)))


@triton.jit
def _load_logits(work: Work, subset: Subset, head: Head, member: tl.tensor, candidates: tl.tensor) -> tl.tensor:
    sources = line(subset.logits, work, head, member, work.G) + head.start + candidates
    return tl.load(sources, candidates < head.count, 0).to(tl.float32)


@triton.jit
def _paper_normalisers(work: Work, subset: Subset) -> None:
    head, candidates, is_idle = my_chunk(work)
    if is_idle:
        return
    for member in range(work.G):
        logits = tl.where(candidates < head.count, _load_logits(work, subset, head, member, candidates), float("-inf"))
        tl.store(totals_of(work, head, member + _SUMS) + tl.program_id(1), _log_sum_exp(logits))


@triton.jit
def _paper_terms(work: Work, subset: Subset, alpha: tl.tensor) -> None:
    """The evidence and the prior before they are normalised, and the sums that fusing them needs."""
    head, candidates, is_idle = my_chunk(work)
    if is_idle:
        return
    live = candidates < head.count
    top, total = tl.full([work.CHUNK], float("-inf"), tl.float32), tl.zeros([work.CHUNK], tl.float32)
    for member in range(work.G):
        log_sum = _log_sum_exp(load_totals(work, head, member + _SUMS, head.count, float("-inf")))
        logits = _load_logits(work, subset, head, member, candidates)
        # If a mask hides every candidate, float32 has lost their number from the log-sum.
        shares = tl.where(log_sum > _LOWEST_LOGIT, logits - log_sum, -tl.log(head.count.to(tl.float32)))
        top, total = _add_exponential(top, total, alpha * tl.where(live, shares, 0.0))
    observed = tl.where(live, tl.exp((top + tl.log(total / work.G)) / alpha), 0.0)

    last = tl.maximum(head.count - 1, 1).to(tl.float32)
    log_newness = tl.log(tl.maximum(candidates / last, _NORM_FLOOR))
    log_oldness = tl.log(tl.maximum((head.count - 1 - candidates) / last, _NORM_FLOOR))
    # Constants go on the right: Triton 3.8's interpreter takes a constexpr times a tensor for a constexpr.
    by_position = log_oldness * _TAIL_POWER - tl.exp(log_newness * _DECAY_POWER) * _DECAY_RATE
    norm = tl.maximum(tl.load(line(subset.key_norms, work, head) + head.start + candidates, live, 1.0), _NORM_FLOOR)
    prior = tl.where(live, tl.exp(tl.log(norm) * _KEY_NORM_POWER + by_position * _POSITION_POWER), 0.0)

    summands = (observed, prior, observed * observed, observed * prior, prior * prior)
    for which in tl.static_range(2):
        tl.store(
            line(work.terms, work, head, which, 2) + candidates, summands[which], roughly_below(candidates, head.count)
        )
    for which in tl.static_range(_SUMS):
        tl.store(totals_of(work, head, which) + tl.program_id(1), tl.sum(summands[which]))


@triton.jit
def _whole_sum(work: Work, head: Head, which: tl.tensor) -> tl.tensor:
    return tl.sum(load_totals(work, head, which, head.count, 0.0))


@triton.jit
def _load_mix(work: Work, head: Head, factors: tl.tuple, candidates: tl.tensor) -> tl.tensor:
    sources, live = line(work.terms, work, head, 0, 2) + candidates, (candidates >= 0) & (candidates < head.count)
    mix = factors[0] * tl.load(sources, live, 0.0) + factors[1] * tl.load(sources + work.size, live, 0.0)
    return tl.maximum(mix, _MIX_FLOOR)


@triton.jit
def _paper_fuse(work: Work, lambda_clip: tl.tensor, alpha_soft: tl.tensor) -> None:
    """Fusion and soft NMS. `f` is the evidence and `r` the prior, as in docs/method.md."""
    head, candidates, is_idle = my_chunk(work)
    if is_idle:
        return
    f_sum = tl.maximum(_whole_sum(work, head, 0), _NORM_FLOOR)
    r_sum = tl.maximum(_whole_sum(work, head, 1), _NORM_FLOOR)
    ff = _whole_sum(work, head, 2) / (f_sum * f_sum)
    fr = _whole_sum(work, head, 3) / (f_sum * r_sum)
    rr = _whole_sum(work, head, 4) / (r_sum * r_sum)
    weight = tl.minimum(tl.maximum((ff - fr) / tl.maximum(ff - 2 * fr + rr, _NORM_FLOOR), 0.0), lambda_clip)
    factors = ((1 - weight) / f_sum, weight / r_sum)

    mix = _load_mix(work, head, factors, candidates)
    nearby_best = mix
    for shift in range(-_NMS_RADIUS, _NMS_RADIUS + 1):
        nearby_best = tl.maximum(nearby_best, _load_mix(work, head, factors, candidates + shift))
    score = tl.log(mix) - alpha_soft * (tl.log(nearby_best) - tl.log(mix))
    tl.store(line(work.scores, work, head) + candidates, score, roughly_below(candidates, head.count))


@triton.jit
def _paper_compete(work: Work, alpha_cross: tl.tensor) -> None:
    """Cross-head competition. Here a program covers one chunk of all of a row's heads."""
    first, start = head_at(work, tl.program_id(0) * work.H), tl.program_id(1) * work.CHUNK
    if (first.is_slow == 0) | (start >= first.count):
        return
    candidates = start + tl.arange(0, work.CHUNK)
    scores, live = line(work.scores, work, first) + candidates, roughly_below(candidates, first.count)
    top, total = tl.full([work.CHUNK], float("-inf"), tl.float32), tl.zeros([work.CHUNK], tl.float32)
    for head in range(work.H):
        top, total = _add_exponential(top, total, tl.load(scores + head * work.size, live, 0.0) / _TEMPERATURE)
    for head in range(work.H):
        score = tl.load(scores + head * work.size, live, 0.0)
        tl.debug_barrier()
        tl.store(scores + head * work.size, score + alpha_cross * (score / _TEMPERATURE - top - tl.log(total)), live)


def paper_scores(selector: PaperSelector, step: Step, subset: Subset, ranking: Ranking) -> None:
    work, grid = work_of(step, ranking)
    _paper_normalisers[grid](work, subset)
    _paper_terms[grid](work, subset, alpha=selector.alpha)
    _paper_fuse[grid](work, lambda_clip=selector.lambda_clip, alpha_soft=selector.alpha_soft)
    _paper_compete[(len(step.selects), grid[1])](work, alpha_cross=selector.alpha_cross)
