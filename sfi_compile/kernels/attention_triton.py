"""One layer's attention, for fast and slow heads in one launch.

The grid is fixed. Each head gets programs in proportion to its tiles, so the GPU is full whichever heads are slow.
A second kernel merges each head's parts.
"""

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels.buffers import Attention, Evidence, Heads, Partials, Policy, Rows
from sfi_compile.kernels.drift_triton import check_drift, drift_arguments
from sfi_compile.kernels.merge_triton import count_parts, merge
from sfi_compile.kernels.overlap_triton import (
    await_inputs,
    overlap_arguments,
    prefetch,
    prefetch_arguments,
    register_limit,
)
from sfi_compile.kernels.ranks_triton import load_span
from sfi_compile.kernels.softmax_triton import absorb, empty_softmax, load_query, load_tile, store_partial, tile_logits

# As timed on an H100 for heads of 128 16-bit elements, with the Selector running beside.
_TILE_POSITIONS = 64
_REGISTERS = 128  # leaves a quarter of a multiprocessor's to the Selector, which otherwise falls layers behind


@triton.jit
def _recent_start(
    source: tl.tensor, exists: tl.tensor, is_slow: tl.tensor, kept_limit: tl.tensor, part_far: tl.tensor
) -> tl.tensor:
    """0 for a head that reads everything, which then needs no look-ups, unless the far guard has to weigh them."""
    start = tl.load(source, mask=exists, other=0)
    return tl.where(is_slow | (start <= kept_limit) if part_far is None else is_slow, 0, start)


@triton.jit(do_not_specialize=["head_count", "sink", "kept_limit", "upcoming_rows", "upcoming_lines"])
def _attend(
    spans: tl.tensor,
    positions: tl.tensor,
    capacity: tl.tensor,
    slow: tl.tensor,
    head_count: tl.tensor,
    recent_start: tl.tensor,
    kept: tl.tensor,
    kept_width: tl.tensor,
    packed_keys: tl.tensor,
    packed_values: tl.tensor,
    sink: tl.tensor,
    kept_limit: tl.tensor,
    query: tl.tensor,
    query_strides: tl.tuple,
    keys: tl.tensor,
    key_strides: tl.tuple,
    values: tl.tensor,
    value_strides: tl.tuple,
    bias: tl.tensor,
    bias_strides: tl.tuple,
    scale: tl.tensor,
    cap: tl.tensor,
    slot_ranges: tl.tensor,
    part_outputs: tl.tensor,
    part_log_sums: tl.tensor,
    part_far: tl.tensor,
    logits_out: tl.tensor,
    key_norms: tl.tensor,
    upcoming: tl.tensor,
    upcoming_rows: tl.tensor,
    upcoming_stride: tl.tensor,
    upcoming_lines: tl.tensor,
    FAST: tl.constexpr,
    SLOW: tl.constexpr,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    E: tl.constexpr,
    BIAS_PER_HEAD: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A head's tiles are its kept ones, then its recent ones. A slow head keeps none, and takes all for recent."""
    await_inputs(OVERLAP)
    every_head = tl.arange(0, BLOCK_HEADS)
    exists = every_head < head_count
    flags = tl.load(slow + every_head, mask=exists, other=0) != 0
    starts = _recent_start(recent_start + every_head, exists, flags, kept_limit, part_far)
    counts = tl.load(spans + every_head // H * 3 + 1, mask=exists, other=0)
    head_tiles = tl.cdiv(tl.minimum(starts, kept_limit), BLOCK_N) + tl.cdiv(counts - starts, BLOCK_N)
    # An empty row still gets a tile, so that some program writes its result.
    head_tiles = tl.where(exists & tl.where(flags, SLOW, FAST), tl.maximum(head_tiles, 1), 0)
    head_parts = count_parts(head_tiles, tl.num_programs(0) - head_count)
    part_ends, all_parts = tl.cumsum(head_parts, 0), tl.sum(head_parts)
    slot = tl.program_id(0)
    if slot >= all_parts:
        return

    index = tl.sum((part_ends <= slot).to(tl.int32)).to(tl.int64)
    row, head = index // H, index % H
    first, count, has_holes = load_span(spans, row)
    is_slow = tl.load(slow + index) != 0
    start_rank = _recent_start(recent_start + index, True, is_slow, kept_limit, part_far) if FAST else 0
    q = load_query(query, query_strides, row, head, G, D, BLOCK_G, BLOCK_D)
    kept_count = tl.minimum(start_rank, kept_limit)
    kept_tiles, recent_tiles = tl.cdiv(kept_count, BLOCK_N), tl.cdiv(count - start_rank, BLOCK_N)
    first_slot = tl.max(tl.where(part_ends <= slot, part_ends, 0))
    parts = tl.sum(tl.where(every_head == index, head_parts, 0))
    tiles, part = (kept_tiles + recent_tiles).to(tl.int64), slot - first_slot
    first_tile, end_tile = (tiles * part // parts).to(tl.int32), (tiles * (part + 1) // parts).to(tl.int32)

    members = tl.arange(0, BLOCK_G)
    head_keys = keys + row * key_strides[0] + head * key_strides[1]
    head_values = values + row * value_strides[0] + head * value_strides[1]
    bias_starts = row * bias_strides[0]
    if BIAS_PER_HEAD:
        bias_starts = bias_starts + (head * G + tl.minimum(members, G - 1))[:, None] * bias_strides[1]
    top, total, weighted = empty_softmax(BLOCK_G, BLOCK_E)
    far = tl.zeros([BLOCK_G], tl.float32)
    if FAST:
        # A look-up takes a stage of its own.
        for tile in tl.range(first_tile, tl.minimum(end_tile, kept_tiles), num_stages=3 if packed_keys is None else 2):
            slots = tile * BLOCK_N + tl.arange(0, BLOCK_N)
            live = slots < kept_count
            where = tl.load(kept + index * kept_width + slots, mask=live, other=0)
            if packed_keys is None:
                k = load_tile(head_keys, key_strides, where, live, D, BLOCK_D)
                v = load_tile(head_values, value_strides, where, live, E, BLOCK_E)
            else:
                k = load_tile(packed_keys + index * kept_width * D, (0, 0, D, 1), slots, live, D, BLOCK_D)
                v = load_tile(packed_values + index * kept_width * E, (0, 0, E, 1), slots, live, E, BLOCK_E)
            logits = tile_logits(q, k, scale, cap, bias, bias_starts, bias_strides[2], where, live)
            top, total, weighted, weights, shrink = absorb(top, total, weighted, logits, v.to(q.dtype))
            if part_far is not None:
                far = far * shrink + tl.sum(tl.where(slots[None, :] >= sink, weights, 0.0), 1)

    # Unrolled into one loop per case: a look-up inside the loop would slow down rows without holes.
    for HOLES in tl.static_range(2):
        if has_holes == HOLES:
            for tile in range(tl.maximum(first_tile - kept_tiles, 0), tl.minimum(end_tile - kept_tiles, recent_tiles)):
                slots = tile * BLOCK_N + tl.arange(0, BLOCK_N)
                ranks = start_rank + slots
                live = ranks < count
                where = tl.load(positions + row * capacity + ranks, mask=live, other=0) if HOLES else first + ranks
                k = load_tile(head_keys, key_strides, where, live, D, BLOCK_D)
                v = load_tile(head_values, value_strides, where, live, E, BLOCK_E)
                logits = tile_logits(q, k, scale, cap, bias, bias_starts, bias_strides[2], where, live)
                if logits_out is not None:
                    targets = logits_out + (index * G + members[:, None]) * capacity + slots[None, :]
                    tl.store(targets, logits, is_slow & (members[:, None] < G), eviction_policy="evict_last")
                if key_norms is not None:
                    wide = k.to(tl.float32)
                    tl.store(key_norms + index * capacity + slots, tl.sqrt(tl.sum(wide * wide, 1)), is_slow)
                top, total, weighted, weights, shrink = absorb(top, total, weighted, logits, v.to(q.dtype))
                if part_far is not None:
                    far *= shrink

    store_partial(part_outputs, part_log_sums, slot, top, total, weighted, G, E)
    if part_far is not None:
        tl.store(part_far + slot * G + members, far / tl.maximum(total, 1.0), mask=members < G)
    if part == 0:
        tl.store(slot_ranges + 2 * index, first_slot)
        tl.store(slot_ranges + 2 * index + 1, first_slot + parts)
    if upcoming is not None:
        prefetch(upcoming, upcoming_rows, upcoming_stride, upcoming_lines, all_parts, slot)


def attend(
    attention: Attention,
    output: Tensor,
    rows: Rows,
    heads: Heads,
    partials: Partials,
    evidence: Evidence | None,
    policy: Policy,
) -> None:
    shared = (attention, output, rows, heads, partials, policy)
    selects = evidence is not None
    if selects and policy.far_limit is not None:
        # The far guard judges by the fast result, so the slow heads are known only after it.
        _launch(*shared, None, fast=True, slow=False)
        _launch(*shared, evidence, fast=False, slow=True)
    elif not selects or policy.drift_limit is None:
        _launch(*shared, evidence, fast=policy.max_interval > 1, slow=True)
    elif attention.fits_budget:
        # The drift guard cannot trip, so attention need not wait for it.
        _launch(*shared, evidence, fast=True, slow=True, drift=drift_arguments(attention.query, rows, heads, policy))
    else:
        check_drift(attention.query, rows, heads, policy)
        _launch(*shared, evidence, fast=True, slow=True)


def _launch(
    attention: Attention,
    output: Tensor,
    rows: Rows,
    heads: Heads,
    partials: Partials,
    policy: Policy,
    evidence: Evidence | None,
    fast: bool,
    slow: bool,
    drift: tuple | None = None,
) -> None:
    head_count = heads.slow.numel()
    slots, group, value_size = partials.outputs.shape
    head_size, bias, sinks = attention.keys.shape[3], attention.bias, attention.sink_logits
    resident = slots - head_count
    # A second wave of programs pays only where rounding up could take most of the first.
    programs = resident if 2 * head_count <= resident else slots
    logits, log_sums, key_norms, sinks_out = vars(evidence).values() if evidence else [None] * 4
    parts = (partials.slot_ranges, partials.outputs, partials.log_sums, None if slow else partials.far)
    sizes = {"H": attention.keys.shape[1], "G": group, "D": head_size, "E": value_size}
    per_head = bias is not None and bias.shape[1] > 1
    shared = {"FAST": fast, "SLOW": slow, "BIAS_PER_HEAD": per_head, **sizes, **overlap_arguments(output.device)}
    # tl.dot needs at least 16 along each side.
    block_g, block_d, block_e = (max(16, triton.next_power_of_2(size)) for size in (group, head_size, value_size))
    # Wider heads and larger groups get fewer positions a tile.
    widening = max(1, max(block_d, block_e) * attention.query.element_size() // 256) * max(1, block_g // 32)
    # Wider elements or tiles would spill under the limit, and with a group of four it costs more than it saves.
    leaves_room = evidence is not None and attention.query.element_size() == 2 and widening == 1 and group <= 2
    limit = register_limit(output.device, _REGISTERS) if leaves_room and not per_head else {}
    _attend[(programs,)](
        rows.spans, rows.positions, rows.positions.shape[1], heads.slow, head_count, heads.recent_start, heads.kept,
        heads.kept.shape[-1], heads.packed_keys, heads.packed_values, policy.sink, policy.sink + policy.selected,
        attention.query, attention.query.stride(), attention.keys, attention.keys.stride(),
        attention.values, attention.values.stride(),
        bias, (0, 0, 0) if bias is None else bias.stride(), attention.scale, attention.cap,
        *parts, logits, key_norms, *prefetch_arguments(attention.upcoming if slow else None),
        BLOCK_G=block_g, BLOCK_D=block_d, BLOCK_E=block_e, BLOCK_N=max(16, _TILE_POSITIONS // widening),
        BLOCK_HEADS=max(32, triton.next_power_of_2(head_count)), num_warps=4, num_stages=2, **limit, **shared,
    )  # fmt: skip
    merge(
        output, partials, resident, log_sums=log_sums, sinks=sinks, sinks_out=sinks_out, heads=heads,
        far_limit=policy.far_limit, drift=drift, head_size=head_size, fast=fast, slow=slow, bias_per_head=per_head,
    )  # fmt: skip
