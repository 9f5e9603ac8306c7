"""The drift guard: how far a head's query has moved, weighed by how much its selections have missed."""

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels import drift
from sfi_compile.kernels.buffers import Evidence, Heads, Policy, Rows
from sfi_compile.kernels.overlap_triton import await_inputs, overlap_arguments
from sfi_compile.kernels.ranks_triton import load_span, ranks_of
from sfi_compile.kernels.softmax_triton import load_query

_POWER = tl.constexpr(drift.DRIFT_POWER)
_DRIFT_MEMORY = tl.constexpr(drift.DRIFT_MEMORY)
_MISS_MEMORY = tl.constexpr(drift.MISS_MEMORY)
_PRIOR = tl.constexpr(drift.MISS_PRIOR)
_PRIOR_WEIGHT = tl.constexpr(drift.MISS_PRIOR_WEIGHT)
_FLOOR = tl.constexpr(drift.DRIFT_FLOOR)


@triton.jit(do_not_specialize=["kept_limit"])
def _check_drift(
    query: tl.tensor,
    query_strides: tl.tuple,
    row_steps: tl.tensor,
    slow: tl.tensor,
    anchor: tl.tensor,
    usual_drift: tl.tensor,
    miss: tl.tensor,
    recent_start: tl.tensor,
    kept_limit: tl.tensor,
    limit: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_D: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP, True)
    index = tl.program_id(0).to(tl.int64)
    members, dims = tl.arange(0, BLOCK_G), tl.arange(0, BLOCK_D)[None, :]
    entries, live = index * G + members, members < G
    slots, inside = anchor + entries[:, None] * D + dims, live[:, None] & (dims < D)
    now = load_query(query, query_strides, index // H, index % H, G, D, BLOCK_G, BLOCK_D).to(tl.float32)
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
    tl.store(slots, now, mask=inside & is_slow)
    tl.store(slow + index, 1, mask=is_slow)


@triton.jit(do_not_specialize=["kept_limit"])
def _note_misses(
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
    BLOCK: tl.constexpr,
) -> None:
    """One program per query head sums over all older positions, and takes the kept ones off again."""
    index = tl.program_id(0).to(tl.int64)
    if tl.load(slow + index) == 0:
        return
    row, entry = index // H, index * G + tl.program_id(1)
    if tl.load(row_steps + row) == 0:
        tl.store(miss + entry, _PRIOR)
        tl.store(miss_count + entry, _PRIOR_WEIGHT)
        return
    first, count, has_holes = load_span(spans, row)
    older, log_sum = tl.load(recent_start + index), tl.load(log_sums + entry)
    if older <= kept_limit:
        return
    logits += entry * capacity
    lanes = tl.arange(0, BLOCK)
    squares = tl.zeros([BLOCK], tl.float32)
    for start in tl.range(0, older, BLOCK, loop_unroll_factor=4):
        # The buffer holds whole tiles, so the mask can be rounded up, which lets the loads be wide.
        logit = tl.load(logits + start + lanes, mask=start + lanes < tl.cdiv(older, 16) * 16, other=0.0)
        squares += tl.where(start + lanes < older, tl.exp((logit - log_sum) * 2), 0.0)
    for start in range(0, kept_limit, BLOCK):
        live = start + lanes < kept_limit
        where = tl.load(kept + index * width + start + lanes, mask=live, other=0)
        ranks = ranks_of(where, first, count, has_holes, positions + row * capacity)
        squares -= tl.exp((tl.load(logits + ranks, mask=live, other=float("-inf")) - log_sum) * 2)

    before, noted = tl.load(miss + entry), tl.minimum(tl.load(miss_count + entry) + 1, _MISS_MEMORY)
    missed = tl.maximum(tl.sum(squares), 0.0)
    tl.debug_barrier()
    tl.store(miss + entry, before + (missed - before) / noted)
    tl.store(miss_count + entry, noted)


def check_drift(query: Tensor, rows: Rows, heads: Heads, policy: Policy) -> None:
    _, head_count, group, head_size = heads.anchor.shape
    _check_drift[(heads.slow.numel(),)](
        query, query.stride(), rows.steps, heads.slow, heads.anchor, heads.usual_drift, heads.miss,
        heads.recent_start, policy.sink + policy.selected, policy.drift_limit,
        H=head_count, G=group, D=head_size, BLOCK_G=triton.next_power_of_2(group),
        BLOCK_D=triton.next_power_of_2(head_size), num_warps=1 if group * head_size <= 1024 else 4,
        **overlap_arguments(query.device),
    )  # fmt: skip


def note_misses(evidence: Evidence, rows: Rows, heads: Heads, policy: Policy) -> None:
    _, head_count, group, capacity = evidence.logits.shape
    _note_misses[(heads.slow.numel(), group)](
        evidence.logits, evidence.log_sums, capacity, rows.spans, rows.positions, rows.steps, heads.slow,
        heads.recent_start, heads.kept, heads.kept.shape[-1], heads.miss, heads.miss_count,
        policy.sink + policy.selected, H=head_count, G=group, BLOCK=2048, num_warps=8,
    )  # fmt: skip
