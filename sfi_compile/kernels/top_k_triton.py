"""Top-K of a slow head's scores. Programs of other heads exit at once.

Searching all scores for the cut would take a dozen passes. So a cheap lower bound on it comes first, then a shortlist
of what reaches the bound, made chunk by chunk in parallel, and the search runs on that. All programs are small, so
that they fit in the room that the main stream's leave on a multiprocessor.
"""

import torch
import triton
import triton.language as tl

from sfi_compile.kernels.buffers import CHUNK, Heads, Policy, Ranking, Rows, padded_chunks
from sfi_compile.kernels.overlap_triton import register_limit
from sfi_compile.kernels.ranks_triton import load_candidates, my_chunk

_BLOCK = 4096
_REGISTERS = 64  # with which eight warps fit beside attention
_top_k_kernel = triton.jit(do_not_specialize=["sink", "recent", "selected", "totals_stride", "chunks"])


@triton.jit
def _load_keys(source: tl.tensor, offsets: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Unsigned integers that sort as the scores do, from scores or from such keys. Padding is 0, and no score is."""
    # Buffers hold whole chunks, so the mask can be rounded up, which lets the loads be wide.
    loaded = tl.load(source + offsets, mask=offsets < tl.cdiv(count, 16) * 16, other=0)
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


@_top_k_kernel
def _bound(
    scores: tl.tensor,
    lists: tl.tensor,
    capacity: tl.tensor,
    totals: tl.tensor,
    totals_stride: tl.tensor,
    chunks: tl.tensor,
    spans: tl.tensor,
    slow: tl.tensor,
    sink: tl.tensor,
    recent: tl.tensor,
    selected: tl.tensor,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Deals the scores out to lanes. What `selected` of the lanes' maxima reach, at least as many scores reach too."""
    index = tl.program_id(0).to(tl.int64)
    _, count = load_candidates(spans, index // H, sink, recent)
    if tl.load(slow + index) == 0:
        return
    lanes = tl.cdiv(2 * selected, BLOCK) * BLOCK
    maxima = lists + index * 2 * capacity
    for first_lane in range(0, tl.minimum(lanes, count), BLOCK):
        offsets = first_lane + tl.arange(0, BLOCK)
        largest = tl.zeros([BLOCK], tl.uint32)
        for start in tl.range(0, count - first_lane, lanes, loop_unroll_factor=2):
            largest = tl.maximum(largest, _load_keys(scores + index * capacity, start + offsets, count))
        tl.store(maxima + offsets, largest.to(tl.int32, bitcast=True), mask=offsets < count)
    tl.debug_barrier()
    bound, _ = _find_cut(maxima, tl.minimum(lanes, count), selected, selected + selected // 8, BLOCK)
    tl.store(totals + index * totals_stride + chunks, tl.maximum(bound, 1).to(tl.int32, bitcast=True))


@_top_k_kernel
def _shortlist(
    scores: tl.tensor,
    lists: tl.tensor,
    capacity: tl.tensor,
    totals: tl.tensor,
    totals_stride: tl.tensor,
    chunks: tl.tensor,
    spans: tl.tensor,
    slow: tl.tensor,
    sink: tl.tensor,
    recent: tl.tensor,
    selected: tl.tensor,
    H: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    WRITE: tl.constexpr,
) -> None:
    """Runs twice: to count each chunk's entries, and then to `WRITE` them after those of the chunks before."""
    index, candidates, _, count, idle = my_chunk(spans, slow, sink, recent, H, CHUNK)
    if idle:
        return
    totals += index * totals_stride
    keys = _load_keys(scores + index * capacity, candidates, count)
    taken = keys >= tl.load(totals + chunks).to(tl.uint32, bitcast=True)
    if WRITE:
        earlier = tl.arange(0, CHUNKS)
        listed = tl.sum(tl.load(totals + earlier, mask=earlier < tl.program_id(1), other=0))
        slots = lists + index * 2 * capacity + listed + tl.cumsum(taken.to(tl.int32), 0) - 1
        tl.store(slots, keys.to(tl.int32, bitcast=True), mask=taken)
        tl.store(slots + capacity, candidates, mask=taken)
    else:
        tl.store(totals + tl.program_id(1), tl.sum(taken.to(tl.int32)))


@_top_k_kernel
def _choose(
    chosen: tl.tensor,
    width: tl.tensor,
    lists: tl.tensor,
    capacity: tl.tensor,
    totals: tl.tensor,
    totals_stride: tl.tensor,
    chunks: tl.tensor,
    spans: tl.tensor,
    slow: tl.tensor,
    sink: tl.tensor,
    recent: tl.tensor,
    selected: tl.tensor,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    _, count = load_candidates(spans, index // H, sink, recent)
    if tl.load(slow + index) == 0:
        return
    every_chunk = tl.arange(0, CHUNKS)
    listed = tl.sum(tl.load(totals + index * totals_stride + every_chunk, every_chunk * CHUNK < count, other=0))
    listed_keys = lists + index * 2 * capacity
    cut, reaching = _find_cut(listed_keys, listed, selected, selected, BLOCK)
    surplus, written = tl.maximum(reaching - selected, 0), 0
    for start in range(0, listed, CHUNK):
        offsets = start + tl.arange(0, CHUNK)
        candidates = tl.load(listed_keys + capacity + offsets, mask=offsets < listed)
        keys = _load_keys(listed_keys, offsets, listed)
        taken = (keys >= cut) & (keys != 0)
        if surplus > 0:  # the oldest ties are dropped
            tied = (keys == cut).to(tl.int32)
            taken &= (tied == 0) | (tl.cumsum(tied, 0) > surplus)
            surplus -= tl.sum(tied)
        tl.store(chosen + index * width + written + tl.cumsum(taken.to(tl.int32), 0) - 1, candidates, mask=taken)
        written += tl.sum(taken.to(tl.int32))


def top_k(rows: Rows, heads: Heads, ranking: Ranking, policy: Policy) -> None:
    if not policy.selected:
        return
    _, head_count, capacity = ranking.scores.shape
    # A head's totals are its chunks' counts, and then its bound.
    totals, chunks = ranking.chunk_totals.view(torch.int32), ranking.chunk_totals.shape[-1]
    shared = (
        ranking.terms.view(torch.int32), capacity, totals, totals.stride(1), chunks, rows.spans, heads.slow,
        policy.sink, policy.recent, policy.selected, head_count,
    )  # fmt: skip
    chunking = {"CHUNK": min(CHUNK, capacity), "CHUNKS": padded_chunks(chunks)}
    whole_head = {"BLOCK": _BLOCK, "num_warps": 8, **register_limit(totals.device, _REGISTERS)}
    _bound[(heads.slow.numel(),)](ranking.scores, *shared, **whole_head)
    for write in (False, True):
        _shortlist[(heads.slow.numel(), chunks)](ranking.scores, *shared, **chunking, WRITE=write)
    _choose[(heads.slow.numel(),)](ranking.chosen, ranking.chosen.shape[-1], *shared, **chunking, **whole_head)
