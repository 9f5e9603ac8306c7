"""Dense attention for a chain or a tree of tokens a row. A program multiplies a split of K with several of them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels.attention import LOWEST_LOGIT, Attention, most_lines, widening_of
from sfi_compile.kernels.attention.softmax import Query, absorb, capped, empty_softmax, in_path, load_query, query_of
from sfi_compile.kernels.attention.split_kv import (
    Partials,
    allocate_partials,
    merge,
    programs_for,
    resident_programs,
    share_out,
    store_partial,
)
from sfi_compile.kernels.common.addressing import (
    Cache,
    cache_of,
    first_position,
    open_head,
    positions_of,
    read_codes,
    units_of,
)
from sfi_compile.kernels.common.overlap import (
    Upcoming,
    await_inputs,
    overlap_arguments,
    prefetch,
    upcoming_of,
)
from sfi_compile.kernels.common.step import Batch

# As timed on an H100 for heads of 128 16-bit elements.
_TILE_POSITIONS = 64
_LEAST_LINES, _WARP_GROUP_LINES = 16, 64
_STAGES = 3
_LOOK_UP_STAGES = 2  # more, so that with pages as many tiles are on their way
_FEW_POSITIONS = 2**15  # of all heads, up to which partial results cost more than reading K and V twice

_LOWEST_LOGIT = tl.constexpr(LOWEST_LOGIT)


@triton.jit(do_not_specialize=["head_count", "width"])
def _attend_multi_query(
    query: Query,
    cache: Cache,
    batch: Batch,
    partials: Partials,
    upcoming: Upcoming,
    head_count: tl.tensor,
    width: tl.tensor,
    BLOCK_W: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Where one tile cannot hold all queries, neighbouring programs take the others, and find K and V in L2."""
    await_inputs(OVERLAP)
    every_head, program = tl.arange(0, BLOCK_HEADS), tl.program_id(1)
    exists = every_head < head_count
    # An empty row still gets a tile, so that some program writes its result.
    head_tiles = tl.maximum(tl.cdiv(tl.load(batch.lengths + every_head // cache.H, exists, 0), BLOCK_N), 1)
    share = share_out(tl.where(exists, head_tiles, 0), program, tl.num_programs(1) - head_count)
    if program >= share.all_splits:
        return

    row, head, lines = share.index // cache.H, share.index % cache.H, tl.arange(0, BLOCK_W * BLOCK_G)
    length, count = tl.load(batch.lengths + row), tl.load(batch.queries + row)
    origin, first = open_head(cache, row, head), first_position(batch, row)
    tokens, members = tl.program_id(0) * BLOCK_W + lines // BLOCK_G, lines % BLOCK_G
    is_query = (tokens < width) & (members < query.G)
    q = load_query(query, cache, share.index, members, tokens, is_query)
    newest = tl.minimum(length - count + tokens, length - 1)
    if batch.oldest is not None:
        oldest = tl.load(batch.oldest + row * width + tokens, tokens < count, 0)
    if batch.ancestors is not None:
        ancestors = tl.load(batch.ancestors + row * width + tokens, tokens < width, 1)
    key_unit, value_unit = units_of(cache, origin)

    top, total, weighted = empty_softmax(BLOCK_W * BLOCK_G, cache.BLOCK_E)
    for tile in range(share.first_tile, tl.minimum(share.end_tile, tl.cdiv(length, BLOCK_N))):
        logical = tile * BLOCK_N + tl.arange(0, BLOCK_N)
        k, v = read_codes(
            cache, origin, positions_of(batch, row, first, logical, logical < length), logical < length, q.dtype
        )
        logits = capped(query, tl.dot(q, tl.trans(k), input_precision="ieee") * (query.scale * key_unit))
        # Not -inf where hidden, since a query may see nothing of a split.
        if batch.oldest is not None:
            logits = tl.where(logical[None, :] >= oldest[:, None], logits, _LOWEST_LOGIT)
        if (tile + 1) * BLOCK_N > length - count:
            is_seen = logical[None, :] <= newest[:, None]
            if batch.ancestors is not None:
                is_seen &= in_path(ancestors, logical - (length - count))
            logits = tl.where(is_seen, logits, _LOWEST_LOGIT)
        top, total, weighted = absorb(top, total, weighted, logits, v)

    softmax = top, total, weighted * value_unit
    store_partial(partials, share, (program * width + tokens) * query.G + members, is_query, softmax, cache.E)
    if upcoming.weight is not None:
        prefetch(upcoming, share.all_splits, program)


class Tiling(NamedTuple):
    lines: int
    positions: int
    warps: int
    stages: int
    programs: int  # on a multiprocessor


def tiling_for(attention: Attention, lines: int, heads: int) -> Tiling:
    """The tile for so many queries of a head, or for as many as fit, where so many `heads` have nearly all the work."""
    query, view = attention.query, attention.view
    widest = max(query.shape[3], view.values.shape[3])
    widening, most = widening_of(widest, query.dtype), most_lines(widest, query.dtype, query.device)
    lines = max(min(triton.next_power_of_2(lines), most), _LEAST_LINES, triton.next_power_of_2(attention.group))
    warps = 8 if _WARP_GROUP_LINES < lines <= most else 4
    is_few = 2 * heads <= resident_programs(query.device, 1) or warps == 8
    if _WARP_GROUP_LINES < most >= lines and is_few and query.itemsize == view.keys.itemsize == 2:
        # Each program leaves a partial result, so here one takes a whole multiprocessor.
        stages = _STAGES + _LOOK_UP_STAGES * (view.pages is not None)
        return Tiling(lines, _TILE_POSITIONS * 8 // warps, warps, stages, 1)
    positions = max(16, _TILE_POSITIONS // widening // max(1, lines // (most * widening)))
    # A third stage would not fit in AMD's 64 KB of shared memory.
    return Tiling(lines, positions, warps, _STAGES if widening == 1 and not torch.version.hip else 2, 2)


def attend_multi_query(attention: Attention, batch: Batch) -> Tensor:
    cache, query, block_g = cache_of(attention.view), attention.query, triton.next_power_of_2(attention.group)
    heads, lines, pages = len(query) * cache.H.value, query.shape[2] * block_g, attention.view.pages
    is_short = heads * attention.view.page * (1 if pages is None else pages.shape[1]) <= _FEW_POSITIONS
    lines, positions, warps, stages, programs = tiling_for(
        attention, min(lines, _WARP_GROUP_LINES) if is_short else lines, heads
    )
    blocks = triton.cdiv(query.shape[2], lines // block_g)
    partials = allocate_partials(
        attention,
        programs_for(heads, max(resident_programs(query.device, programs) // blocks, 1)),
    )
    _attend_multi_query[(blocks, len(partials.outputs))](
        query_of(attention), cache, batch, partials, upcoming_of(attention.upcoming),
        head_count=len(partials.ranges), width=query.shape[2],
        BLOCK_W=lines // block_g, BLOCK_G=block_g, BLOCK_N=positions,
        BLOCK_HEADS=max(32, triton.next_power_of_2(len(partials.ranges))),
        num_warps=warps, num_stages=stages, **overlap_arguments(query.device),
    )  # fmt: skip
    return merge(attention, partials)
