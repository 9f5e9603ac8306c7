"""The first and last kernel of a step. One program handles one row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels.buffers import PROBES, BoundaryTable, Heads, Policy, Rows, masked_from
from sfi_compile.kernels.drift import TRIGGER_MISS
from sfi_compile.kernels.ranks_triton import load_span, positions_of

_TRIGGER_MISS = tl.constexpr(TRIGGER_MISS)
_POLICY_ARGUMENTS = ["kept_limit", "max_interval", "min_interval"]


@triton.jit
def _load_valid(
    row_mask: tl.tensor, stride: tl.tensor, offsets: tl.tensor, length: tl.tensor, MASKED: tl.constexpr
) -> tl.tensor:
    """`MASKED` is the largest value that masks: 0 for a bool mask."""
    inside = offsets < length
    return inside & (tl.load(row_mask + offsets * stride, mask=inside, other=0).to(tl.float32) > MASKED)


@triton.jit
def _scan_span(
    row_mask: tl.tensor, stride: tl.tensor, length: tl.tensor, MASKED: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    firsts = tl.zeros([BLOCK], tl.int32) + length
    counts = tl.zeros([BLOCK], tl.int32)
    ends = tl.zeros([BLOCK], tl.int32)
    for start in range(0, length, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        valid = _load_valid(row_mask, stride, offsets, length, MASKED)
        firsts = tl.where(valid, tl.minimum(firsts, offsets), firsts)
        counts += valid.to(tl.int32)
        ends = tl.where(valid, offsets + 1, ends)
    end = tl.max(ends)
    return tl.minimum(tl.min(firsts), end), tl.sum(counts), end


@triton.jit
def _list_positions(
    row_mask: tl.tensor,
    stride: tl.tensor,
    end: tl.tensor,
    row_positions: tl.tensor,
    old_count: tl.tensor,
    MASKED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Fill `row_positions`, and return how many of its first `old_count` entries that changed."""
    listed = 0
    changed = 0
    for start in range(0, end, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        valid = _load_valid(row_mask, stride, offsets, end, MASKED)
        ranks = listed + tl.cumsum(valid.to(tl.int32), 0) - 1
        known = valid & (ranks < old_count)
        changed += tl.sum((known & (tl.load(row_positions + ranks, mask=known, other=0) != offsets)).to(tl.int32))
        tl.debug_barrier()
        tl.store(row_positions + ranks, offsets, mask=valid)
        listed += tl.sum(valid.to(tl.int32))
    tl.debug_barrier()
    return changed


@triton.jit
def _probe(
    keys: tl.tensor,
    strides: tl.tuple,
    probes: tl.tensor,
    row: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    has_holes: tl.tensor,
    row_positions: tl.tensor,
    WIDTH: tl.constexpr,
    D: tl.constexpr,
    PROBES: tl.constexpr,
    SAVE: tl.constexpr,
) -> tl.tensor:
    """Save the probed keys (`WIDTH` is H * D), or count the elements that differ from the saved ones."""
    probe = tl.arange(0, PROBES)
    ranks = count - 1 - (count - 1) * probe // PROBES
    positions = positions_of(ranks, ranks >= 0, first, has_holes, row_positions).to(tl.int64)
    differing = 0
    for start in range(0, WIDTH, 1024):
        column = (start + tl.arange(0, 1024)).to(tl.int64)[None, :]
        source = keys + row * strides[0] + column // D * strides[1] + positions[:, None] * strides[2]
        now = tl.load(source + column % D * strides[3], mask=column < WIDTH, other=0.0)
        saved = probes + (row * PROBES + probe[:, None]) * WIDTH + column
        if SAVE:
            tl.store(saved, now, mask=column < WIDTH)
        else:
            differing += tl.sum((now != tl.load(saved, mask=column < WIDTH, other=0.0)).to(tl.int32))
    return differing


@triton.jit
def _row_heads(
    row: tl.tensor, layer_stride: tl.tensor, L: tl.constexpr, H: tl.constexpr, N: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """Offsets of one row's heads in every layer, padded to `N`, in a tensor with `WIDTH` elements a head."""
    index = tl.arange(0, N)
    return index // H * layer_stride + (row * H + index % H) * WIDTH, index < L * H


@triton.jit
def _count_fast_reads(
    counters: tl.tensor, recent_starts: tl.tensor, is_fast: tl.tensor, count: tl.tensor, kept_limit: tl.tensor
) -> None:
    starts = tl.load(recent_starts, mask=is_fast, other=0)
    reads = tl.where(is_fast, tl.minimum(starts, kept_limit) + count - starts, 0)
    tl.atomic_add(counters + 3, tl.sum(reads.to(tl.int64)), sem="relaxed")


@triton.jit(do_not_specialize=["length", "vocabulary", "states", "token_stride", *_POLICY_ARGUMENTS])
def _open_step(
    mask: tl.tensor,
    mask_strides: tl.tuple,
    length: tl.tensor,
    keys: tl.tensor,
    key_strides: tl.tuple,
    token_ids: tl.tensor,
    token_stride: tl.tensor,
    token_class: tl.tensor,
    vocabulary: tl.tensor,
    next_state: tl.tensor,
    states: tl.tensor,
    spans: tl.tensor,
    positions: tl.tensor,
    capacity: tl.tensor,
    closed: tl.tensor,
    probes: tl.tensor,
    boundary_state: tl.tensor,
    row_steps: tl.tensor,
    row_restarts: tl.tensor,
    miss: tl.tensor,
    miss_layer_stride: tl.tensor,
    slow: tl.tensor,
    forced: tl.tensor,
    age: tl.tensor,
    recent_start: tl.tensor,
    layer_stride: tl.tensor,
    counters: tl.tensor,
    kept_limit: tl.tensor,
    max_interval: tl.tensor,
    min_interval: tl.tensor,
    FIRE_ON_BOUNDARY: tl.constexpr,
    FAR_GUARD: tl.constexpr,
    G: tl.constexpr,
    MASKED: tl.constexpr,
    L: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
    HEADS: tl.constexpr,
    PROBES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    row_positions = positions + row * capacity
    old_first = tl.load(spans + 3 * row)
    old_count = tl.load(spans + 3 * row + 1)
    old_end = tl.load(spans + 3 * row + 2)
    changed = 0
    if mask is None:
        first, count, end = length * 0, length, length
    else:
        row_mask = mask + row * mask_strides[0]
        first, count, end = _scan_span(row_mask, mask_strides[1], length, MASKED, BLOCK)
        if end - first != count:
            changed = _list_positions(row_mask, mask_strides[1], end, row_positions, old_count, MASKED, BLOCK)
    grew = (first == old_first) & (count == old_count + 1) & (end == old_end + 1) & (old_count > 0)
    continues = grew & (changed == 0) & (tl.load(closed + row) != 0)
    if continues:
        has_holes = end - first != count
        differing = _probe(
            keys, key_strides, probes, row, old_count, first, has_holes, row_positions, H * D, D, PROBES, False
        )
        continues = differing == 0

    heads, live = _row_heads(row, layer_stride, L, H, HEADS, 1)
    ages = tl.load(age + heads, mask=live, other=0) + 1
    is_slow = (ages >= max_interval) | (continues == 0) | (tl.load(forced + heads, mask=live, other=0) != 0)
    if token_ids is not None:
        before = tl.where(continues, tl.load(boundary_state + row), 0)
        token = tl.load(token_ids + row * token_stride)
        kind = tl.load(token_class + token, mask=(token >= 0) & (token < vocabulary), other=0)
        after = tl.load(next_state + kind * states + before)
        fired = after % 2 == 1 if FIRE_ON_BOUNDARY else (before % 2 == 1) & (after % 2 == 0)
        triggered = fired & (ages >= min_interval)
        if miss is not None:
            groups, _ = _row_heads(row, miss_layer_stride, L, H, HEADS, G)
            misses = tl.zeros([HEADS], tl.float32)
            for member in range(G):
                misses += tl.load(miss + groups + member, mask=live, other=0.0)
            triggered &= misses / G >= _TRIGGER_MISS
        is_slow |= triggered
    steps = tl.where(continues, tl.load(row_steps + row) + 1, 0)
    restarts = tl.where(continues | (count == 0), 0, tl.load(row_restarts + row) + 1)

    # Every thread has read the old state before any thread replaces it.
    tl.debug_barrier()
    if token_ids is not None:
        tl.store(boundary_state + row, after)
    tl.store(spans + 3 * row, first)
    tl.store(spans + 3 * row + 1, count)
    tl.store(spans + 3 * row + 2, end)
    tl.store(closed + row, 0)
    tl.store(row_steps + row, steps)
    tl.store(row_restarts + row, restarts)
    tl.store(age + heads, ages, mask=live)
    tl.store(slow + heads, is_slow.to(tl.int32), mask=live)
    if FAR_GUARD:
        _count_fast_reads(counters, recent_start + heads, live & (is_slow == 0), count, kept_limit)


@triton.jit(do_not_specialize=["kept_limit", "recent"])
def _close_step(
    keys: tl.tensor,
    key_strides: tl.tuple,
    spans: tl.tensor,
    positions: tl.tensor,
    capacity: tl.tensor,
    closed: tl.tensor,
    probes: tl.tensor,
    slow: tl.tensor,
    age: tl.tensor,
    recent_start: tl.tensor,
    layer_stride: tl.tensor,
    counters: tl.tensor,
    kept_limit: tl.tensor,
    recent: tl.tensor,
    FAR_GUARD: tl.constexpr,
    ROWS: tl.constexpr,
    L: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
    HEADS: tl.constexpr,
    PROBES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    first, count, has_holes = load_span(spans, row)
    heads, live = _row_heads(row, layer_stride, L, H, HEADS, 1)
    flags = tl.load(slow + heads, mask=live, other=0)
    tl.store(age + heads, 0, mask=flags != 0)
    tl.store(recent_start + heads, tl.maximum(count - recent, 0), mask=flags != 0)
    tl.store(closed + row, 1)
    if count == 0:
        return
    _probe(keys, key_strides, probes, row, count, first, has_holes, positions + row * capacity, H * D, D, PROBES, True)

    # The first row that has a valid position counts the step.
    earlier = tl.arange(0, ROWS)
    is_first = tl.max(tl.load(spans + 3 * earlier + 1, mask=earlier < row, other=0)) == 0
    slow_heads = tl.sum(flags).to(tl.int64)
    tl.atomic_add(counters, is_first.to(tl.int64), sem="relaxed")
    tl.atomic_add(counters + 1, L * H, sem="relaxed")
    tl.atomic_add(counters + 2, slow_heads, sem="relaxed")
    tl.atomic_add(counters + 3, slow_heads * count, sem="relaxed")
    tl.atomic_add(counters + 4, count.to(tl.int64) * (L * H), sem="relaxed")
    if not FAR_GUARD:
        _count_fast_reads(counters, recent_start + heads, live & (flags == 0), count, kept_limit)


def _sizes(rows: Rows, heads: Heads) -> dict[str, int]:
    layers, _, head_count = heads.slow.shape
    padded = triton.next_power_of_2(layers * head_count)
    return {"L": layers, "H": head_count, "D": rows.probes.shape[-1], "HEADS": padded, "PROBES": PROBES}


def open_step(
    mask: Tensor | None,
    length: int,
    deepest_keys: Tensor,
    token_ids: Tensor | None,
    boundaries: BoundaryTable | None,
    rows: Rows,
    heads: Heads,
    policy: Policy,
    counters: Tensor,
) -> None:
    trigger: tuple = (None, 0, None, 0, None, 0)
    if boundaries is not None and token_ids is not None:
        classes, transitions = boundaries.token_class, boundaries.next_state
        trigger = (token_ids, token_ids.stride(0), classes, len(classes), transitions, transitions.shape[1])
    _open_step[(len(rows.spans),)](
        mask, (0, 0) if mask is None else mask.stride(), length, deepest_keys, deepest_keys.stride(), *trigger,
        rows.spans, rows.positions, rows.positions.shape[1], rows.closed, rows.probes, rows.boundary_state,
        rows.steps, rows.restarts, None if policy.drift_limit is None else heads.miss, heads.miss.stride(0),
        heads.slow, heads.forced, heads.age, heads.recent_start, heads.slow.stride(0), counters,
        policy.sink + policy.selected, policy.max_interval, policy.min_interval,
        FIRE_ON_BOUNDARY=policy.fire_on_boundary, FAR_GUARD=policy.far_limit is not None, G=heads.miss.shape[-1],
        MASKED=0.0 if mask is None or mask.dtype == torch.bool else masked_from(mask.dtype),
        BLOCK=4096, num_warps=16, **_sizes(rows, heads),
    )  # fmt: skip


def close_step(deepest_keys: Tensor, rows: Rows, heads: Heads, policy: Policy, counters: Tensor) -> None:
    _close_step[(len(rows.spans),)](
        deepest_keys, deepest_keys.stride(), rows.spans, rows.positions, rows.positions.shape[1], rows.closed,
        rows.probes, heads.slow, heads.age, heads.recent_start, heads.slow.stride(0), counters,
        policy.sink + policy.selected, policy.recent, FAR_GUARD=policy.far_limit is not None,
        ROWS=max(32, triton.next_power_of_2(len(rows.spans))), num_warps=16, **_sizes(rows, heads),
    )  # fmt: skip
