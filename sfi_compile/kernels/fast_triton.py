"""Attention over sink + selected + recent, split over several programs a head, and the guard that merges them."""

import math

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels.buffers import PROGRAMS_PER_SM, Attention, Heads, Partials, Policy, Rows
from sfi_compile.kernels.drift_triton import check_drift
from sfi_compile.kernels.ranks_triton import load_span
from sfi_compile.kernels.softmax_triton import (
    Tiling,
    absorb,
    empty_softmax,
    launch_arguments,
    load_query,
    load_tile,
    merge_outputs,
    partial_shares,
    store_partial,
    tile_logits,
)

TILING = Tiling(positions=64, warps=4, stages=3, programs_per_sm=2)
_MAX_SPLITS = 32


@triton.jit(do_not_specialize=["sink", "kept_limit"])
def _fast_attention(
    spans: tl.tensor,
    positions: tl.tensor,
    capacity: tl.tensor,
    slow: tl.tensor,
    recent_start: tl.tensor,
    kept: tl.tensor,
    kept_width: tl.tensor,
    packed_keys: tl.tensor,
    packed_values: tl.tensor,
    part_far: tl.tensor,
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
    part_outputs: tl.tensor,
    part_log_sums: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, head = index // H, index % H
    # Loaded before the branch, so that their latencies overlap.
    is_slow = tl.load(slow + index)
    first, count, has_holes = load_span(spans, row)
    start_rank = tl.load(recent_start + index)
    q = load_query(query, query_strides, row, head, G, D, BLOCK_G, BLOCK_D)
    if is_slow != 0:
        return

    # The splits share out the kept tiles and the recent tiles as one list.
    kept_count = tl.minimum(start_rank, kept_limit)
    kept_tiles = tl.cdiv(kept_count, BLOCK_N)
    tiles = kept_tiles + tl.cdiv(count - start_rank, BLOCK_N)
    split, splits = tl.program_id(1), tl.num_programs(1)
    first_tile, end_tile = tiles * split // splits, tiles * (split + 1) // splits

    keys += row * key_strides[0] + head * key_strides[1]
    values += row * value_strides[0] + head * value_strides[1]
    top, total, weighted = empty_softmax(BLOCK_G, BLOCK_D)
    far = tl.zeros([BLOCK_G], tl.float32)
    for tile in range(first_tile, tl.minimum(end_tile, kept_tiles)):
        slots = tile * BLOCK_N + tl.arange(0, BLOCK_N)
        live = slots < kept_count
        where = tl.load(kept + index * kept_width + slots, mask=live, other=0)
        if packed_keys is None:
            k = load_tile(keys, key_strides, where, live, D, BLOCK_D)
            v = load_tile(values, value_strides, where, live, D, BLOCK_D)
        else:
            k = load_tile(packed_keys + index * kept_width * D, (0, 0, D, 1), slots, live, D, BLOCK_D)
            v = load_tile(packed_values + index * kept_width * D, (0, 0, D, 1), slots, live, D, BLOCK_D)
        logits = tile_logits(q, k, scale, bias, bias_strides, row, where, live)
        top, total, weighted, weights, shrink = absorb(top, total, weighted, logits, v)
        far = far * shrink + tl.sum(tl.where(slots[None, :] >= sink, weights, 0.0), 1)

    # Unrolled into one loop per case: a look-up inside the loop would slow down rows without holes.
    for HOLES in tl.static_range(2):
        if has_holes == HOLES:
            for tile in range(tl.maximum(first_tile - kept_tiles, 0), end_tile - kept_tiles):
                ranks = start_rank + tile * BLOCK_N + tl.arange(0, BLOCK_N)
                live = ranks < count
                where = tl.load(positions + row * capacity + ranks, mask=live, other=0) if HOLES else first + ranks
                k = load_tile(keys, key_strides, where, live, D, BLOCK_D)
                v = load_tile(values, value_strides, where, live, D, BLOCK_D)
                logits = tile_logits(q, k, scale, bias, bias_strides, row, where, live)
                top, total, weighted, weights, shrink = absorb(top, total, weighted, logits, v)
                far *= shrink

    slot = index * splits + split
    store_partial(part_outputs, part_log_sums, slot, top, total, weighted, G, D)
    members = tl.arange(0, BLOCK_G)
    tl.store(part_far + slot * G + members, far / tl.maximum(total, 1.0), mask=members < G)


@triton.jit(do_not_specialize=["splits", "kept_limit"])
def _guard(
    output: tl.tensor,
    slow: tl.tensor,
    forced: tl.tensor,
    far: tl.tensor,
    part_outputs: tl.tensor,
    part_log_sums: tl.tensor,
    part_far: tl.tensor,
    splits: tl.tensor,
    far_limit: tl.tensor,
    query: tl.tensor,
    query_strides: tl.tuple,
    row_steps: tl.tensor,
    anchor: tl.tensor,
    usual_drift: tl.tensor,
    miss: tl.tensor,
    recent_start: tl.tensor,
    kept_limit: tl.tensor,
    drift_limit: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> None:
    """One program per query head, and with the drift guard one more per head."""
    index, member = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if member == G:
        check_drift(
            index, query, query_strides, row_steps, slow, forced, anchor, usual_drift, miss, recent_start, kept_limit,
            drift_limit, H, G, D, BLOCK_G, BLOCK_D,
        )  # fmt: skip
        return
    # A slow head's partials are stale, but skipping it would cost the others a wait for the flag. Its output is
    # overwritten by slow attention, and its flag can only be set again.
    split = tl.arange(0, BLOCK_SPLITS)
    entries, live = (index * splits + split) * G + member, split < splits
    shares, _ = partial_shares(part_log_sums, entries, live)
    dims = tl.arange(0, BLOCK_D)
    merged = merge_outputs(part_outputs, entries, live, shares, dims, D)
    far_now = tl.sum(shares * tl.load(part_far + entries, mask=live, other=0.0))
    tripped = (tl.abs(far_now - tl.load(far + index * G + member)) > far_limit) | (tl.load(forced + index) != 0)
    tl.store(output + (index * G + member) * D + dims, merged, mask=dims < D)
    tl.store(slow + index, 1, mask=tripped)


def _splits(heads: Heads, partials: Partials) -> int:
    head_count = heads.slow.numel()
    programs = (len(partials.outputs) - head_count) // PROGRAMS_PER_SM * TILING.programs_per_sm
    return max(1, min(programs // head_count, _MAX_SPLITS))


def fast_attention(attention: Attention, rows: Rows, heads: Heads, partials: Partials, policy: Policy) -> None:
    _fast_attention[(heads.slow.numel(), _splits(heads, partials))](
        rows.spans, rows.positions, rows.positions.shape[1], heads.slow, heads.recent_start, heads.kept,
        heads.kept.shape[-1], heads.packed_keys, heads.packed_values, partials.far, policy.sink,
        policy.sink + policy.selected, **launch_arguments(attention, partials, TILING),
    )  # fmt: skip


def guard(query: Tensor, output: Tensor, rows: Rows, heads: Heads, partials: Partials, policy: Policy) -> None:
    _, head_count, group, head_size = heads.anchor.shape
    splits = _splits(heads, partials)
    far_limit, drift_limit = (math.inf if limit is None else limit for limit in (policy.far_limit, policy.drift_limit))
    _guard[(heads.slow.numel(), group + (policy.drift_limit is not None))](
        output, heads.slow, heads.forced, heads.far, partials.outputs, partials.log_sums, partials.far, splits,
        far_limit, query, query.stride(), rows.steps, heads.anchor, heads.usual_drift, heads.miss,
        heads.recent_start, policy.sink + policy.selected, drift_limit,
        H=head_count, G=group, D=head_size, BLOCK_G=triton.next_power_of_2(group),
        BLOCK_D=triton.next_power_of_2(head_size), BLOCK_SPLITS=triton.next_power_of_2(splits),
        num_warps=1 if splits <= 8 and group * head_size <= 1024 else 4,
    )  # fmt: skip
