"""Dense attention over codes, for one token a row or a few. `merge.py` adds the edges."""

from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels.attention import LOWEST_LOGIT, Attention
from sfi_compile.kernels.attention.softmax import Query, empty_softmax, load_query, query_of
from sfi_compile.kernels.attention.split_kv import (
    Partials,
    allocate_partials,
    programs_for,
    resident_programs,
    share_out,
    store_partial,
)
from sfi_compile.kernels.common.addressing import Cache
from sfi_compile.kernels.common.overlap import (
    Upcoming,
    await_inputs,
    overlap_arguments,
    prefetch,
    release_next,
    upcoming_of,
)
from sfi_compile.kernels.common.step import Batch
from sfi_compile.kernels.low_bit.addressing import NEWEST, SINK, Coded, coded_of, edges_of, open_codes, tile_of
from sfi_compile.kernels.low_bit.encode import encode
from sfi_compile.kernels.low_bit.merge import merge_with_edges
from sfi_compile.kernels.low_bit.softmax import absorb_run, rotated_queries

_LOWEST_LOGIT = tl.constexpr(LOWEST_LOGIT)
# As timed on an H100 for heads of 128.
_TILE_ELEMENTS, _MOST_LINES, _PROGRAMS_PER_SM, _STAGES, _WARPS = 8192, 32, 4, 2, 4


@triton.jit(do_not_specialize=["head_count", "width"])
def _attend_coded(
    query: Query,
    edges: Cache,
    coded: Coded,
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
    await_inputs(OVERLAP)
    release_next(OVERLAP)
    every_head, program = tl.arange(0, BLOCK_HEADS), tl.program_id(1)
    exists = every_head < head_count
    # A row with nothing but edges still gets a tile, so that some program writes its result.
    head_tiles = tl.maximum(tl.cdiv(tl.load(batch.lengths + every_head // edges.H, exists, 0) - NEWEST, BLOCK_N), 1)
    share = share_out(tl.where(exists, head_tiles, 0), program, tl.num_programs(1) - head_count)
    if program >= share.all_splits:
        return

    row, lines = share.index // edges.H, tl.arange(0, BLOCK_W * BLOCK_G)
    head, length = open_codes(coded, row, share.index % edges.H), tl.load(batch.lengths + row)
    tokens, members = tl.program_id(0) * BLOCK_W + lines // BLOCK_G, lines % BLOCK_G
    is_query = (tokens < width) & (members < query.G)
    q = rotated_queries(query, coded, head, load_query(query, edges, share.index, members, tokens, is_query))

    softmax, end = empty_softmax(BLOCK_W * BLOCK_G, coded.SIZE_E), length - NEWEST
    for first in range(share.first_tile * BLOCK_N, tl.minimum(share.end_tile * BLOCK_N, end), BLOCK_N):
        positions, hidden = first + tl.arange(0, BLOCK_N), 0.0
        if batch.queries is not None:
            newest = length - tl.load(batch.queries + row) + tokens
            hidden = tl.where(positions[None, :] <= newest[:, None], 0.0, _LOWEST_LOGIT)
        softmax = absorb_run(softmax, query, coded, head, q, first, (positions >= SINK) & (positions < end), hidden)

    store_partial(partials, share, (program * width + tokens) * query.G + members, is_query, softmax, coded.SIZE_E)
    if upcoming.weight is not None:
        prefetch(upcoming, share.all_splits, program)


def attend_coded(attention: Attention, batch: Batch) -> Tensor:
    view, query, block_g = attention.view, attention.query, triton.next_power_of_2(attention.group)
    coded, head_count, width = coded_of(view), len(query) * view.keys.shape[1], query.shape[2]
    if attention.new is not None and batch.queries is not None:  # or else the merge stores them
        encode(view, attention.new, batch._replace(is_new=None), width)
        attention = replace(attention, new=None)
    block_w = min(triton.next_power_of_2(width), max(_MOST_LINES // block_g, 1))
    blocks, resident = triton.cdiv(width, block_w), resident_programs(query.device, _PROGRAMS_PER_SM)
    partials = allocate_partials(attention, programs_for(head_count, max(resident // blocks, 1)), coded.SIZE_E.value)
    _attend_coded[(blocks, len(partials.outputs))](
        query_of(attention), edges_of(view), coded, batch, partials, upcoming_of(attention.upcoming), head_count, width,
        BLOCK_W=block_w, BLOCK_G=block_g, BLOCK_N=tile_of(coded, _TILE_ELEMENTS),
        BLOCK_HEADS=max(32, triton.next_power_of_2(head_count)),
        num_warps=_WARPS, num_stages=_STAGES, **overlap_arguments(query.device),
    )  # fmt: skip
    return merge_with_edges(attention, batch, partials)
