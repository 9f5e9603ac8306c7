"""The drift guard: how far a head's query has moved, weighed by how much its selections have missed."""

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels import drift
from sfi_compile.kernels.buffers import CHUNK, Evidence, Heads, Policy, Ranking, Rows, padded_chunks
from sfi_compile.kernels.overlap_triton import await_inputs, overlap_arguments
from sfi_compile.kernels.ranks_triton import load_span, ranks_of
from sfi_compile.kernels.softmax_triton import load_query

_POWER = tl.constexpr(drift.DRIFT_POWER)
_DRIFT_MEMORY = tl.constexpr(drift.DRIFT_MEMORY)
_MISS_MEMORY = tl.constexpr(drift.MISS_MEMORY)
_PRIOR = tl.constexpr(drift.MISS_PRIOR)
_PRIOR_WEIGHT = tl.constexpr(drift.MISS_PRIOR_WEIGHT)
_FLOOR = tl.constexpr(drift.DRIFT_FLOOR)


@triton.jit
def check_head(index: tl.tensor, arguments: tl.tuple, H: tl.constexpr, G: tl.constexpr, D: tl.constexpr) -> None:
    """`arguments` come from `drift_arguments`, and end with the query's strides."""
    query, row_steps, slow, anchor, usual_drift, miss, miss_count, recent_start, kept_limit, limit = arguments[:10]
    BLOCK_G: tl.constexpr = triton.next_power_of_2(G)
    BLOCK_D: tl.constexpr = triton.next_power_of_2(D)
    members, dims = tl.arange(0, BLOCK_G), tl.arange(0, BLOCK_D)[None, :]
    entries, live = index * G + members, members < G
    slots, inside = anchor + entries[:, None] * D + dims, live[:, None] & (dims < D)
    now = load_query(query, arguments[10:], index // H, index % H, G, D, BLOCK_G, BLOCK_D).to(tl.float32)
    then = tl.load(slots, mask=inside, other=0.0)
    steps = tl.load(row_steps + index // H)
    usual = tl.load(usual_drift + entries, mask=live, other=0.0)
    risks = tl.load(miss + entries, mask=live, other=0.0)
    is_slow = tl.load(slow + index) != 0
    skips_some = tl.load(recent_start + index) > kept_limit

    moved = tl.sum((now - then) * (now - then), 1) / tl.maximum(tl.sum(now * now + then * then, 1), _FLOOR)
    usual += (moved - usual) / tl.minimum(tl.maximum(steps, 1), _DRIFT_MEMORY)
    ratio = moved / tl.maximum(usual, _FLOOR)
    for _ in tl.static_range(_POWER):
        risks *= ratio
    is_slow |= skips_some & (tl.sqrt(tl.sum(risks) / G) > limit)
    # Every thread has read the old state before any thread replaces it.
    tl.debug_barrier()
    tl.store(usual_drift + entries, tl.where(steps > 0, usual, 0.0), mask=live)
    tl.store(miss + entries, _PRIOR, mask=live & (steps == 0))
    tl.store(miss_count + entries, _PRIOR_WEIGHT, mask=live & (steps == 0))
    tl.store(slots, now, mask=inside & is_slow)
    tl.store(slow + index, 1, mask=is_slow)


@triton.jit
def _check_drift(arguments: tl.tuple, H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    await_inputs(OVERLAP, RELEASE=True)
    check_head(tl.program_id(0).to(tl.int64), arguments, H, G, D)


@triton.jit(do_not_specialize=["kept_limit", "totals_stride"])
def _sum_squares(
    logits: tl.tensor,
    log_sums: tl.tensor,
    capacity: tl.tensor,
    totals: tl.tensor,
    totals_stride: tl.tensor,
    slow: tl.tensor,
    recent_start: tl.tensor,
    kept_limit: tl.tensor,
    G: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """The squared attention on one chunk of the positions that were older than recent."""
    index, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    older = tl.load(recent_start + index)
    if (tl.load(slow + index) == 0) | (older <= kept_limit) | (chunk * CHUNK >= older):
        return
    ranks = chunk * CHUNK + tl.arange(0, CHUNK)
    for member in tl.range(G, loop_unroll_factor=2):
        entry = index * G + member
        # The buffer holds whole chunks, so the load needs no mask, which lets it be wide.
        squares = tl.exp((tl.load(logits + entry * capacity + ranks) - tl.load(log_sums + entry)) * 2)
        total = tl.sum(tl.where(ranks < older, squares, 0.0))
        tl.store(totals + index * totals_stride + member * tl.num_programs(1) + chunk, total)


@triton.jit(do_not_specialize=["kept_limit", "totals_stride", "chunks"])
def _note_misses(
    totals: tl.tensor,
    totals_stride: tl.tensor,
    chunks: tl.tensor,
    logits: tl.tensor,
    log_sums: tl.tensor,
    capacity: tl.tensor,
    spans: tl.tensor,
    positions: tl.tensor,
    row_steps: tl.tensor,
    slow: tl.tensor,
    recent_start: tl.tensor,
    kept: tl.tensor,
    width: tl.tensor,
    miss: tl.tensor,
    miss_count: tl.tensor,
    kept_limit: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """One program per query head adds up the chunks, and takes the kept positions off again."""
    index = tl.program_id(0).to(tl.int64)
    if tl.load(slow + index) == 0:
        return
    row, entry = index // H, index * G + tl.program_id(1)
    if tl.load(row_steps + row) == 0:
        return
    first, count, has_holes = load_span(spans, row)
    older, log_sum = tl.load(recent_start + index), tl.load(log_sums + entry)
    if older <= kept_limit:
        return
    logits += entry * capacity
    every_chunk, lanes = tl.arange(0, CHUNKS), tl.arange(0, CHUNK)
    totals += index * totals_stride + tl.program_id(1) * chunks
    whole = tl.sum(tl.load(totals + every_chunk, mask=every_chunk * CHUNK < older, other=0.0))
    squares = tl.zeros([CHUNK], tl.float32)
    for start in range(0, kept_limit, CHUNK):
        live = start + lanes < kept_limit
        where = tl.load(kept + index * width + start + lanes, mask=live, other=0)
        ranks = ranks_of(where, first, count, has_holes, positions + row * capacity)
        squares += tl.exp((tl.load(logits + ranks, mask=live, other=float("-inf")) - log_sum) * 2)

    before, noted = tl.load(miss + entry), tl.minimum(tl.load(miss_count + entry) + 1, _MISS_MEMORY)
    missed = tl.maximum(whole - tl.sum(squares), 0.0)
    tl.debug_barrier()
    tl.store(miss + entry, before + (missed - before) / noted)
    tl.store(miss_count + entry, noted)


def drift_arguments(query: Tensor, rows: Rows, heads: Heads, policy: Policy) -> tuple:
    record = (heads.anchor, heads.usual_drift, heads.miss, heads.miss_count)
    limits = (policy.sink + policy.selected, policy.drift_limit)
    return query, rows.steps, heads.slow, *record, heads.recent_start, *limits, *query.stride()


def check_drift(query: Tensor, rows: Rows, heads: Heads, policy: Policy) -> None:
    _, head_count, group, head_size = heads.anchor.shape
    _check_drift[(heads.slow.numel(),)](
        drift_arguments(query, rows, heads, policy), H=head_count, G=group, D=head_size,
        num_warps=1 if group * head_size <= 1024 else 4, **overlap_arguments(query.device),
    )  # fmt: skip


def note_misses(evidence: Evidence, rows: Rows, heads: Heads, ranking: Ranking, policy: Policy) -> None:
    _, head_count, group, capacity = evidence.logits.shape
    totals, chunks, kept_limit = ranking.chunk_totals, ranking.chunk_totals.shape[-1], policy.sink + policy.selected
    sizes = {"G": group, "CHUNK": min(CHUNK, capacity)}
    _sum_squares[(heads.slow.numel(), chunks)](
        evidence.logits, evidence.log_sums, capacity, totals, totals.stride(1), heads.slow, heads.recent_start,
        kept_limit, **sizes,
    )  # fmt: skip
    _note_misses[(heads.slow.numel(), group)](
        totals, totals.stride(1), chunks, evidence.logits, evidence.log_sums, capacity, rows.spans, rows.positions,
        rows.steps, heads.slow, heads.recent_start, heads.kept, heads.kept.shape[-1], heads.miss, heads.miss_count,
        kept_limit, H=head_count, CHUNKS=padded_chunks(chunks), **sizes, num_warps=8,
    )  # fmt: skip
