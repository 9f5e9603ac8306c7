"""Top-K and the packed copies. Searching all scores for the cut would take a dozen passes.

So a cheap lower bound on it comes first, then a shortlist of what reaches the bound, made chunk by chunk in parallel,
and the search runs on that. All programs are small, so that they fit in the room that the main stream's leave on a
multiprocessor.
"""

import torch
import triton
import triton.language as tl

from sfi_compile.kernels.attention import Subset
from sfi_compile.kernels.common.addressing import Cache, cache_of, first_position, open_head, positions_of, read, write
from sfi_compile.kernels.common.overlap import register_limit
from sfi_compile.kernels.common.step import Batch, Step
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.slow_fast import Ranking
from sfi_compile.kernels.slow_fast.chunks import (
    Work,
    head_at,
    line,
    load_totals,
    my_chunk,
    roughly_below,
    totals_of,
    work_of,
)

_BLOCK, _PACK_BLOCK = 4096, 64
_REGISTERS = 64  # with which eight warps fit beside attention
_COUNTS, _BOUND = tl.constexpr(0), tl.constexpr(1)  # which of a head's totals


@triton.jit
def _load_keys(source: tl.tensor, offsets: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Unsigned integers that sort as the scores do, from scores or from such keys. Padding is 0, and no score is."""
    loaded = tl.load(source + offsets, roughly_below(offsets, count), 0)
    if loaded.dtype == tl.float32:
        bits = tl.where(loaded == 0.0, 0.0, loaded).to(tl.int32, bitcast=True)
        keys = tl.maximum((bits ^ ((bits >> 31) | -0x80000000)).to(tl.uint32, bitcast=True), 1)
    else:
        keys = loaded.to(tl.uint32, bitcast=True)
    return tl.where(offsets < count, keys, 0).to(tl.uint32)


@triton.jit
def _find_cut(source: tl.tensor, count: tl.tensor, least: tl.tensor, most: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """A key that from `least` to `most` keys reach, or more if they tie, and how many do. Two bits a round."""
    cut = tl.zeros([], tl.uint32)
    reaching = count
    shift = 30
    while (shift >= 0) & (reaching > most):
        step = tl.cast(1 << shift, tl.uint32)
        one, two, three = 0, 0, 0
        for start in range(0, count, BLOCK):
            keys = _load_keys(source, start + tl.arange(0, BLOCK), count)
            # A block's count fits in 16 bits, so two share a sum.
            pair = tl.sum(tl.where(keys >= cut + step, tl.where(keys >= cut + 2 * step, 0x10001, 1), 0))
            one += pair & 0xFFFF
            two += pair >> 16
            three += tl.sum((keys >= cut + 3 * step).to(tl.int32))
        tallies = (one, two, three)
        for digit in tl.static_range(3):
            enough = tallies[digit] >= least
            cut = tl.where(enough, cut + step, cut)
            reaching = tl.where(enough, tallies[digit], reaching)
        shift -= 2
    return cut, reaching


@triton.jit
def _bound(work: Work, BLOCK: tl.constexpr) -> None:
    """Spreads the scores over lanes. What `selected` of the lanes' maxima reach, at least as many scores reach too."""
    head = head_at(work, tl.program_id(0))
    if head.is_slow == 0:
        return
    scores, maxima = line(work.scores, work, head), line(work.terms, work, head, 0, 2)
    lanes = (2 * work.selected + BLOCK - 1) // BLOCK * BLOCK
    for first_lane in range(0, tl.minimum(head.count, lanes), BLOCK):
        offsets = first_lane + tl.arange(0, BLOCK)
        largest = tl.zeros([BLOCK], tl.uint32)
        for start in tl.range(0, head.count - first_lane, lanes, loop_unroll_factor=2):
            largest = tl.maximum(largest, _load_keys(scores, start + offsets, head.count))
        tl.store(maxima + offsets, largest.to(tl.int32, bitcast=True), offsets < head.count)
    tl.debug_barrier()
    bound, _ = _find_cut(
        maxima, tl.minimum(head.count, lanes), work.selected, work.selected + work.selected // 8, BLOCK
    )
    tl.store(totals_of(work, head, _BOUND), tl.maximum(bound, 1).to(tl.int32, bitcast=True))


@triton.jit
def _shortlist(work: Work, WRITE: tl.constexpr) -> None:
    """Runs twice: to count each chunk's entries, and then to `WRITE` them after those of the chunks before."""
    head, candidates, is_idle = my_chunk(work)
    if is_idle:
        return
    keys = _load_keys(line(work.scores, work, head), candidates, head.count)
    taken = keys >= tl.load(totals_of(work, head, _BOUND)).to(tl.uint32, bitcast=True)
    if WRITE:
        listed = tl.sum(load_totals(work, head, _COUNTS, tl.program_id(1) * work.CHUNK, 0))
        targets = line(work.terms, work, head, 0, 2) + listed + tl.cumsum(taken.to(tl.int32), 0) - 1
        tl.store(targets, keys.to(tl.int32, bitcast=True), taken)
        tl.store(targets + work.size, candidates, taken)
    else:
        tl.store(totals_of(work, head, _COUNTS) + tl.program_id(1), tl.sum(taken.to(tl.int32)))


@triton.jit
def _choose(work: Work, subset: Subset, BLOCK: tl.constexpr) -> None:
    head = head_at(work, tl.program_id(0))
    if head.is_slow == 0:
        return
    listed, shortlist = tl.sum(load_totals(work, head, _COUNTS, head.count, 0)), line(work.terms, work, head, 0, 2)
    cut, reaching = _find_cut(shortlist, listed, work.selected, work.selected, BLOCK)
    surplus, targets = tl.maximum(reaching - work.selected, 0), subset.kept + head.own * subset.width + head.start
    for start in range(0, listed, work.CHUNK):
        offsets = start + tl.arange(0, work.CHUNK)
        candidates = tl.load(shortlist + work.size + offsets, offsets < listed)
        keys = _load_keys(shortlist, offsets, listed)
        taken = (keys >= cut) & (keys != 0)
        if surplus > 0:  # the oldest ties are dropped
            tied = (keys == cut).to(tl.int32)
            taken &= (tied == 0) | (tl.cumsum(tied, 0) > surplus)
            surplus -= tl.sum(tied)
        tl.store(targets + tl.cumsum(taken.to(tl.int32), 0) - 1, head.start + candidates, taken)
        targets += tl.sum(taken.to(tl.int32))


@triton.jit
def _pack(work: Work, cache: Cache, packed: Cache, batch: Batch, subset: Subset, BLOCK: tl.constexpr) -> None:
    head = head_at(work, tl.program_id(0))
    if head.is_slow == 0:
        return
    row, number, places = head.index // work.H, head.index % work.H, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = places < head.start + tl.minimum(head.count, work.selected)
    logical = tl.load(subset.kept + head.own * subset.width + places, live, 0)
    k, v = read(
        cache, open_head(cache, row, number), positions_of(batch, row, first_position(batch, row), logical, live), live
    )
    write(packed, open_head(packed, head.own // work.H, number), places, live, k, v)


def top_k(step: Step, subset: Subset, ranking: Ranking) -> None:
    if not step.budget.selected:
        return
    integers = ranking._replace(terms=ranking.terms.view(torch.int32), totals=ranking.totals.view(torch.int32))
    work, grid = work_of(step, integers)
    whole_head = {"BLOCK": _BLOCK, "num_warps": 8, **register_limit(step.shape.device, _REGISTERS)}
    _bound[grid[:1]](work, **whole_head)
    _shortlist[grid](work, WRITE=False)
    _shortlist[grid](work, WRITE=True)
    _choose[grid[:1]](work, subset, **whole_head)


def pack(step: Step, subset: Subset, ranking: Ranking, view: KVView, packed: KVView) -> None:
    work, (head_count, _) = work_of(step, ranking)
    grid = head_count, triton.cdiv(subset.width, _PACK_BLOCK)
    _pack[grid](work, cache_of(view), cache_of(packed), step.batch, subset, BLOCK=_PACK_BLOCK)
