"""Dense attention for the flagged heads.

The grid is fixed. Its programs share out the slow heads' tiles evenly, so that one slow head fills the GPU, and a
step with none costs only an empty launch.
"""

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels.buffers import PROGRAMS_PER_SM, Attention, Evidence, Heads, Partials, Rows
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

TILING = Tiling(positions=64, warps=4, stages=2, programs_per_sm=3)
_MERGE_DIMS = 32


@triton.jit(do_not_specialize=["head_count"])
def _slow_attention(
    spans: tl.tensor,
    positions: tl.tensor,
    capacity: tl.tensor,
    slow: tl.tensor,
    head_count: tl.tensor,
    slot_ranges: tl.tensor,
    logits_out: tl.tensor,
    key_norms: tl.tensor,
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
    BLOCK_HEADS: tl.constexpr,
) -> None:
    every_head = tl.arange(0, BLOCK_HEADS)
    flags = tl.load(slow + every_head, mask=every_head < head_count, other=0)
    counts = tl.load(spans + every_head // H * 3 + 1, mask=every_head < head_count, other=0)
    # An empty row still gets a tile, so that some program writes its result.
    head_tiles = tl.where(flags != 0, tl.maximum(tl.cdiv(counts, BLOCK_N), 1), 0)
    all_tiles = tl.sum(head_tiles)
    program = tl.program_id(0)
    share = tl.cdiv(all_tiles, tl.num_programs(0))
    cursor = program * share
    stop = tl.minimum(cursor + share, all_tiles)
    if cursor >= stop:
        return

    head_ends = tl.cumsum(head_tiles, 0)
    members = tl.arange(0, BLOCK_G)[:, None]
    while cursor < stop:
        index = tl.sum((head_ends <= cursor).to(tl.int32)).to(tl.int64)
        row, head = index // H, index % H
        first, count, has_holes = load_span(spans, row)
        head_start = tl.max(tl.where(head_ends <= cursor, head_ends, 0))
        head_end = head_start + tl.maximum(tl.cdiv(count, BLOCK_N), 1)
        part_end = tl.minimum(head_end, stop)

        q = load_query(query, query_strides, row, head, G, D, BLOCK_G, BLOCK_D)
        head_keys = keys + row * key_strides[0] + head * key_strides[1]
        head_values = values + row * value_strides[0] + head * value_strides[1]
        top, total, weighted = empty_softmax(BLOCK_G, BLOCK_D)
        # Unrolled into one loop per case: a look-up inside the loop would slow down rows without holes.
        for HOLES in tl.static_range(2):
            if has_holes == HOLES:
                for tile in range(cursor - head_start, tl.minimum(part_end - head_start, tl.cdiv(count, BLOCK_N))):
                    ranks = tile * BLOCK_N + tl.arange(0, BLOCK_N)
                    live = ranks < count
                    where = tl.load(positions + row * capacity + ranks, mask=live, other=0) if HOLES else first + ranks
                    k = load_tile(head_keys, key_strides, where, live, D, BLOCK_D)
                    v = load_tile(head_values, value_strides, where, live, D, BLOCK_D)
                    logits = tile_logits(q, k, scale, bias, bias_strides, row, where, live)
                    if logits_out is not None:
                        tl.store(logits_out + (index * G + members) * capacity + ranks[None, :], logits, members < G)
                    if key_norms is not None:
                        wide = k.to(tl.float32)
                        tl.store(key_norms + index * capacity + ranks, tl.sqrt(tl.sum(wide * wide, 1)))
                    top, total, weighted, weights, shrink = absorb(top, total, weighted, logits, v)

        # Program and head only ever go up along the list of tiles, so their sum names a part.
        store_partial(part_outputs, part_log_sums, program + index, top, total, weighted, G, D)
        tl.store(slot_ranges + 2 * index, program + index, mask=cursor == head_start)
        tl.store(slot_ranges + 2 * index + 1, program + index + 1, mask=part_end == head_end)
        cursor = part_end


@triton.jit
def _merge(
    output: tl.tensor,
    log_sums: tl.tensor,
    slow: tl.tensor,
    slot_ranges: tl.tensor,
    part_outputs: tl.tensor,
    part_log_sums: tl.tensor,
    G: tl.constexpr,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
) -> None:
    index, member = tl.program_id(0).to(tl.int64), tl.program_id(1)
    first_slot, end_slot = tl.load(slot_ranges + 2 * index), tl.load(slot_ranges + 2 * index + 1)
    if tl.load(slow + index) == 0:
        return
    slots = first_slot + tl.arange(0, BLOCK_SLOTS)
    entries, live = slots * G + member, slots < end_slot
    shares, log_sum = partial_shares(part_log_sums, entries, live)
    dims = tl.program_id(2) * BLOCK_D + tl.arange(0, BLOCK_D)
    merged = merge_outputs(part_outputs, entries, live, shares, dims, D)
    tl.store(output + (index * G + member) * D + dims, merged, mask=dims < D)
    if log_sums is not None:
        tl.store(log_sums + index * G + member, log_sum, mask=tl.program_id(2) == 0)


def slow_attention(
    attention: Attention, output: Tensor, rows: Rows, heads: Heads, partials: Partials, evidence: Evidence | None
) -> None:
    head_count = heads.slow.numel()
    slots, group, head_size = partials.outputs.shape
    programs = (slots - head_count) // PROGRAMS_PER_SM * TILING.programs_per_sm
    logits, log_sums, key_norms = (evidence.logits, evidence.log_sums, evidence.key_norms) if evidence else [None] * 3
    _slow_attention[(programs,)](
        rows.spans, rows.positions, rows.positions.shape[1], heads.slow, head_count, partials.slot_ranges,
        logits, key_norms, BLOCK_HEADS=max(32, triton.next_power_of_2(head_count)),
        **launch_arguments(attention, partials, TILING),
    )  # fmt: skip
    _merge[(head_count, group, triton.cdiv(head_size, _MERGE_DIMS))](
        output, log_sums, heads.slow, partials.slot_ranges, partials.outputs, partials.log_sums,
        G=group, D=head_size, BLOCK_D=_MERGE_DIMS, BLOCK_SLOTS=triton.next_power_of_2(programs), num_warps=4,
    )  # fmt: skip
