"""Dense attention for one token a row, which reads a prefix once for all the rows that share it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels.attention import Attention, Segments
from sfi_compile.kernels.attention.multi_query import tiling_for
from sfi_compile.kernels.attention.softmax import Query, absorb, capped, empty_softmax, load_query, query_of
from sfi_compile.kernels.attention.split_kv import Partials, merge, pick, resident_programs, share_out, store_partial
from sfi_compile.kernels.common.addressing import Cache, cache_of, open_head, read_codes, units_of
from sfi_compile.kernels.common.overlap import Upcoming, await_inputs, overlap_arguments, prefetch, upcoming_of

_FIRST_WAVE = 0.85  # of the programs that fit at once, the share that long segments get


@triton.jit(do_not_specialize=["head_count"])
def _attend_shared(
    query: Query,
    cache: Cache,
    segments: Segments,
    partials: Partials,
    upcoming: Upcoming,
    head_count: tl.tensor,
    R: tl.constexpr,
    LINES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A segment's heads are shared out as a row's are. Its lines are the queries of all its rows."""
    # The prefixes start first, and the rows' own segments, which are often short, take turns beside them.
    every_head, program = tl.arange(0, BLOCK_HEADS), tl.num_programs(0) - 1 - tl.program_id(0)
    exists = every_head < head_count
    starts = tl.load(segments.starts + every_head // cache.H, exists, 0)
    ends = tl.load(segments.ends + every_head // cache.H, exists, 0)
    # An empty segment still gets a tile, so that some program writes its result.
    head_tiles = tl.where(exists, tl.cdiv(tl.maximum(ends - starts, 1), BLOCK_N), 0)
    share = share_out(head_tiles, program, tl.num_programs(0) - head_count)
    if program >= share.all_splits:
        return

    segment = share.index // cache.H
    head = share.index % cache.H
    lines = tl.arange(0, LINES)
    is_query = lines < tl.load(segments.counts + segment) * query.G
    rows = tl.load(segments.rows + segment * R + lines // query.G, is_query, 0)
    origin = open_head(cache, tl.load(segments.rows + segment * R), head)
    start, end = tl.multiple_of(pick(starts, share.is_mine), BLOCK_N), pick(ends, share.is_mine)
    await_inputs(OVERLAP)
    q = load_query(query, cache, rows * cache.H + head, lines % query.G, 0, is_query)
    key_unit, value_unit = units_of(cache, origin)
    top, total, weighted = empty_softmax(LINES, cache.BLOCK_E)
    for first in range(start + share.first_tile * BLOCK_N, tl.minimum(start + share.end_tile * BLOCK_N, end), BLOCK_N):
        positions = tl.multiple_of(first, BLOCK_N) + tl.arange(0, BLOCK_N)
        k, v = read_codes(cache, origin, positions, positions < end, q.dtype, ONCE=True)
        logits = capped(query, tl.dot(q, tl.trans(k), input_precision="ieee") * (query.scale * key_unit))
        logits = tl.where(positions[None, :] < end, logits, float("-inf"))
        top, total, weighted = absorb(top, total, weighted, logits, v)

    softmax = top, total, weighted * value_unit
    store_partial(partials, share, program * R * query.G + lines, is_query, softmax, cache.E)
    if upcoming.weight is not None:
        prefetch(upcoming, share.all_splits, program)


def attend_shared(attention: Attention, segments: Segments) -> Tensor:
    query, view, (count, most_rows) = attention.query, attention.view, segments.rows.shape
    head_count, lines = count * view.keys.shape[1], most_rows * attention.group
    tiling = tiling_for(attention, lines, (count - len(query)) * view.keys.shape[1])
    programs = round(resident_programs(query.device, tiling.programs) * _FIRST_WAVE) + head_count
    log_sums = query.new_empty(programs, lines, dtype=torch.float32)
    outputs, ranges = log_sums.new_empty(programs, lines, view.values.shape[3]), segments.ends.new_empty(head_count, 2)
    partials = Partials(outputs, log_sums, ranges)
    _attend_shared[(programs,)](
        query_of(attention), cache_of(view), segments, partials, upcoming_of(attention.upcoming), head_count,
        R=most_rows, LINES=tiling.lines, BLOCK_N=tiling.positions,
        BLOCK_HEADS=max(32, triton.next_power_of_2(head_count)),
        num_warps=tiling.warps, num_stages=tiling.stages, **overlap_arguments(query.device),
    )  # fmt: skip
    return merge(attention, partials, segments)
