"""The selectors' scores.

One program covers one chunk of one head's candidates, and exits at once unless the head is slow. Whatever spans
chunks (a running maximum, a normaliser) goes through `Ranking.chunk_totals` to the next kernel.
"""

from typing import Any

import triton
import triton.language as tl

from sfi_compile import selectors
from sfi_compile.kernels.buffers import CHUNK, PAPER_SUMS, Evidence, Heads, Policy, Ranking, Rows, padded_chunks
from sfi_compile.kernels.ranks_triton import load_candidates, my_chunk
from sfi_compile.selectors import LookaheadSelector, PaperSelector

_SUMS = tl.constexpr(PAPER_SUMS)
_NORM_FLOOR = tl.constexpr(selectors.NORM_FLOOR)
_MIX_FLOOR = tl.constexpr(selectors.MIX_FLOOR)
_KEY_NORM_POWER = tl.constexpr(selectors.KEY_NORM_POWER)
_DECAY_RATE = tl.constexpr(selectors.DECAY_RATE)
_DECAY_POWER = tl.constexpr(selectors.DECAY_POWER)
_TAIL_POWER = tl.constexpr(selectors.TAIL_POWER)
_POSITION_POWER = tl.constexpr(selectors.POSITION_POWER)
_NMS_RADIUS = tl.constexpr(selectors.NMS_RADIUS)
_TEMPERATURE = tl.constexpr(selectors.CROSS_HEAD_TEMPERATURE)

_scoring_kernel = triton.jit(do_not_specialize=["sink", "recent"])


@triton.jit
def _totals(chunk_totals: tl.tensor, index: tl.tensor, which: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """Where a head keeps one total per chunk."""
    return chunk_totals + (index * (G + _SUMS) + which) * tl.num_programs(1)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _add_exponential(top: tl.tensor, total: tl.tensor, exponent: tl.tensor) -> tl.tuple:
    """One step of an element-wise log-sum-exp, whose value is `top + log(total)`."""
    new_top = tl.maximum(top, exponent)
    return new_top, total * tl.exp(top - new_top) + tl.exp(exponent - new_top)


@triton.jit
def _log_sum_exp(exponents: tl.tensor) -> tl.tensor:
    top = tl.max(exponents)
    return top + tl.log(tl.sum(tl.exp(exponents - top)))


@_scoring_kernel
def _lookahead_mass(
    logits: tl.tensor,
    log_sums: tl.tensor,
    decay: tl.tensor,
    spans: tl.tensor,
    slow: tl.tensor,
    terms: tl.tensor,
    chunk_totals: tl.tensor,
    capacity: tl.tensor,
    sink: tl.tensor,
    recent: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    index, candidates, start, count, idle = my_chunk(spans, slow, sink, recent, H, CHUNK)
    if idle:
        return
    live = candidates < count
    top, total = tl.full([CHUNK], float("-inf"), tl.float32), tl.zeros([CHUNK], tl.float32)
    for member in tl.range(G, loop_unroll_factor=2):
        logit = tl.load(logits + (index * G + member) * capacity + start + candidates, live, 0).to(tl.float32)
        top, total = _add_exponential(top, total, logit - tl.load(log_sums + index * G + member))
    mass = tl.where(live, top + tl.log(total), float("-inf"))
    tl.store(terms + index * 2 * capacity + candidates, mass)
    handed_on = tl.max(mass - decay * (CHUNK - tl.arange(0, CHUNK)))
    tl.store(_totals(chunk_totals, index, 0, G) + tl.program_id(1), handed_on)


@_scoring_kernel
def _lookahead_spread(
    scores: tl.tensor,
    penalty: tl.tensor,
    decay: tl.tensor,
    recency: tl.tensor,
    spans: tl.tensor,
    slow: tl.tensor,
    terms: tl.tensor,
    chunk_totals: tl.tensor,
    capacity: tl.tensor,
    sink: tl.tensor,
    recent: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    index, candidates, _, count, idle = my_chunk(spans, slow, sink, recent, H, CHUNK)
    if idle:
        return
    chunks = tl.arange(0, CHUNKS)
    handed_on = tl.load(_totals(chunk_totals, index, 0, G) + chunks, chunks < tl.program_id(1), other=float("-inf"))
    incoming = tl.max(handed_on - decay * ((tl.program_id(1) - 1 - chunks) * CHUNK))
    mass = tl.load(terms + index * 2 * capacity + candidates)
    # The ramp restarts in each chunk, which keeps it small enough for float32.
    ramp = decay * tl.arange(0, CHUNK)
    inherited = tl.maximum(tl.associative_scan(mass + ramp, 0, _larger), incoming) - ramp - penalty
    distance = tl.maximum(recent + count - 1 - candidates, 1).to(tl.float32)
    tl.store(scores + index * capacity + candidates, tl.maximum(mass, inherited) - recency * tl.log(distance))


@_scoring_kernel
def _paper_normalisers(
    logits: tl.tensor,
    spans: tl.tensor,
    slow: tl.tensor,
    terms: tl.tensor,
    chunk_totals: tl.tensor,
    capacity: tl.tensor,
    sink: tl.tensor,
    recent: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    index, candidates, start, count, idle = my_chunk(spans, slow, sink, recent, H, CHUNK)
    if idle:
        return
    for member in range(G):
        source = logits + (index * G + member) * capacity + start + candidates
        log_sum = _log_sum_exp(tl.load(source, mask=candidates < count, other=float("-inf")))
        tl.store(_totals(chunk_totals, index, _SUMS + member, G) + tl.program_id(1), log_sum)


@_scoring_kernel
def _paper_terms(
    logits: tl.tensor,
    key_norms: tl.tensor,
    alpha: tl.tensor,
    spans: tl.tensor,
    slow: tl.tensor,
    terms: tl.tensor,
    chunk_totals: tl.tensor,
    capacity: tl.tensor,
    sink: tl.tensor,
    recent: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """The evidence and the prior before they are normalised, and the sums that fusing them needs."""
    index, candidates, start, count, idle = my_chunk(spans, slow, sink, recent, H, CHUNK)
    if idle:
        return
    live = candidates < count
    chunks = tl.arange(0, CHUNKS)
    top, total = tl.full([CHUNK], float("-inf"), tl.float32), tl.zeros([CHUNK], tl.float32)
    for member in range(G):
        source = _totals(chunk_totals, index, _SUMS + member, G) + chunks
        log_sum = _log_sum_exp(tl.load(source, mask=chunks * CHUNK < count, other=float("-inf")))
        logit = tl.load(logits + (index * G + member) * capacity + start + candidates, mask=live, other=0.0)
        top, total = _add_exponential(top, total, alpha * tl.where(live, logit - log_sum, 0.0))
    observed = tl.where(live, tl.exp((top + tl.log(total / G)) / alpha), 0.0)

    last = tl.maximum(count - 1, 1).to(tl.float32)
    log_newness = tl.log(tl.maximum(candidates / last, _NORM_FLOOR))
    log_oldness = tl.log(tl.maximum((count - 1 - candidates) / last, _NORM_FLOOR))
    # Constants go on the right: Triton 3.8's interpreter takes a constexpr times a tensor for a constexpr.
    by_position = log_oldness * _TAIL_POWER - tl.exp(log_newness * _DECAY_POWER) * _DECAY_RATE
    norm = tl.maximum(tl.load(key_norms + index * capacity + start + candidates, mask=live, other=1.0), _NORM_FLOOR)
    prior = tl.where(live, tl.exp(tl.log(norm) * _KEY_NORM_POWER + by_position * _POSITION_POWER), 0.0)

    tl.store(terms + index * 2 * capacity + candidates, observed)
    tl.store(terms + (index * 2 + 1) * capacity + candidates, prior)
    summands = (observed, prior, observed * observed, observed * prior, prior * prior)
    for which in tl.static_range(_SUMS):
        tl.store(_totals(chunk_totals, index, which, G) + tl.program_id(1), tl.sum(summands[which]))


@triton.jit
def _whole_sum(totals: tl.tensor, count: tl.tensor, CHUNK: tl.constexpr, CHUNKS: tl.constexpr) -> tl.tensor:
    chunks = tl.arange(0, CHUNKS)
    return tl.sum(tl.load(totals + chunks, mask=chunks * CHUNK < count, other=0.0))


@triton.jit
def _load_mix(
    observed: tl.tensor, prior: tl.tensor, factors: tl.tuple, candidates: tl.tensor, count: tl.tensor
) -> tl.tensor:
    live = (candidates >= 0) & (candidates < count)
    mix = factors[0] * tl.load(observed + candidates, mask=live, other=0.0)
    return tl.maximum(mix + factors[1] * tl.load(prior + candidates, mask=live, other=0.0), _MIX_FLOOR)


@_scoring_kernel
def _paper_fuse(
    scores: tl.tensor,
    lambda_clip: tl.tensor,
    alpha_soft: tl.tensor,
    spans: tl.tensor,
    slow: tl.tensor,
    terms: tl.tensor,
    chunk_totals: tl.tensor,
    capacity: tl.tensor,
    sink: tl.tensor,
    recent: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """Fusion and soft NMS. `f` is the evidence and `r` the prior, as in docs/method.md."""
    index, candidates, _, count, idle = my_chunk(spans, slow, sink, recent, H, CHUNK)
    if idle:
        return
    f_sum = tl.maximum(_whole_sum(_totals(chunk_totals, index, 0, G), count, CHUNK, CHUNKS), _NORM_FLOOR)
    r_sum = tl.maximum(_whole_sum(_totals(chunk_totals, index, 1, G), count, CHUNK, CHUNKS), _NORM_FLOOR)
    ff = _whole_sum(_totals(chunk_totals, index, 2, G), count, CHUNK, CHUNKS) / (f_sum * f_sum)
    fr = _whole_sum(_totals(chunk_totals, index, 3, G), count, CHUNK, CHUNKS) / (f_sum * r_sum)
    rr = _whole_sum(_totals(chunk_totals, index, 4, G), count, CHUNK, CHUNKS) / (r_sum * r_sum)
    weight = tl.minimum(tl.maximum((ff - fr) / tl.maximum(ff - 2 * fr + rr, _NORM_FLOOR), 0.0), lambda_clip)
    factors = ((1 - weight) / f_sum, weight / r_sum)

    observed = terms + index * 2 * capacity
    mix = _load_mix(observed, observed + capacity, factors, candidates, count)
    nearby_best = mix
    for shift in range(-_NMS_RADIUS, _NMS_RADIUS + 1):
        nearby = _load_mix(observed, observed + capacity, factors, candidates + shift, count)
        nearby_best = tl.maximum(nearby_best, nearby)
    score = tl.log(mix)
    tl.store(scores + index * capacity + candidates, score - alpha_soft * (tl.log(nearby_best) - score))


@_scoring_kernel
def _paper_compete(
    scores: tl.tensor,
    alpha_cross: tl.tensor,
    spans: tl.tensor,
    slow: tl.tensor,
    capacity: tl.tensor,
    sink: tl.tensor,
    recent: tl.tensor,
    H: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Cross-head competition. Here a program covers one chunk of all of a row's heads."""
    row = tl.program_id(0).to(tl.int64)
    _, count = load_candidates(spans, row, sink, recent)
    if tl.program_id(1) * CHUNK >= count:
        return
    row_scores = scores + row * H * capacity + tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    top, total = tl.full([CHUNK], float("-inf"), tl.float32), tl.zeros([CHUNK], tl.float32)
    for head in range(H):
        if tl.load(slow + row * H + head) != 0:
            top, total = _add_exponential(top, total, tl.load(row_scores + head * capacity) / _TEMPERATURE)
    for head in range(H):
        if tl.load(slow + row * H + head) != 0:
            score = tl.load(row_scores + head * capacity)
            tl.debug_barrier()
            tl.store(row_scores + head * capacity, score + alpha_cross * (score / _TEMPERATURE - top - tl.log(total)))


def _launch_plan(
    evidence: Evidence, rows: Rows, heads: Heads, ranking: Ranking, policy: Policy
) -> tuple[tuple[int, int], int, dict[str, Any]]:
    """The grid, the padded number of chunks, and the arguments that the per-head kernels share."""
    batch, head_count, group, capacity = evidence.logits.shape
    chunks = ranking.chunk_totals.shape[-1]
    shared = {
        "spans": rows.spans,
        "slow": heads.slow,
        "terms": ranking.terms,
        "chunk_totals": ranking.chunk_totals,
        "capacity": capacity,
        "sink": policy.sink,
        "recent": policy.recent,
        "H": head_count,
        "G": group,
        "CHUNK": min(CHUNK, capacity),
    }
    return (batch * head_count, chunks), padded_chunks(chunks), shared


def lookahead_scores(
    selector: LookaheadSelector, evidence: Evidence, rows: Rows, heads: Heads, ranking: Ranking, policy: Policy
) -> None:
    grid, chunks, shared = _launch_plan(evidence, rows, heads, ranking, policy)
    _lookahead_mass[grid](evidence.logits, evidence.log_sums, selector.decay, **shared)
    _lookahead_spread[grid](ranking.scores, selector.penalty, selector.decay, selector.recency, CHUNKS=chunks, **shared)


def paper_scores(
    selector: PaperSelector, evidence: Evidence, rows: Rows, heads: Heads, ranking: Ranking, policy: Policy
) -> None:
    grid, chunks, shared = _launch_plan(evidence, rows, heads, ranking, policy)
    _paper_normalisers[grid](evidence.logits, **shared)
    _paper_terms[grid](evidence.logits, evidence.key_norms, selector.alpha, CHUNKS=chunks, **shared)
    _paper_fuse[grid](ranking.scores, selector.lambda_clip, selector.alpha_soft, CHUNKS=chunks, **shared)
    per_row = {name: value for name, value in shared.items() if name not in ("terms", "chunk_totals", "G")}
    _paper_compete[(len(rows.spans), grid[1])](ranking.scores, selector.alpha_cross, **per_row)
