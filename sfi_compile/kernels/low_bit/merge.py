"""Ends attention over codes: attends to the edges, merges the partials in and rotates those back.

One more program a head stores the step's K and V, whose codes nothing reads in this step. The launch before has waited
for the queries and those, so all but the merge itself can run beside it.
"""

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels.attention import LOWEST_LOGIT, Attention, output_of
from sfi_compile.kernels.attention.softmax import Query, capped, load_query, query_of
from sfi_compile.kernels.attention.split_kv import Partials, merge_splits, merged
from sfi_compile.kernels.common.addressing import Cache, open_head, read
from sfi_compile.kernels.common.overlap import await_inputs, overlap_arguments
from sfi_compile.kernels.common.step import BLOCK, Batch
from sfi_compile.kernels.low_bit.addressing import (
    NEWEST,
    SINK,
    Coded,
    coded_of,
    edge_places,
    edge_positions,
    edges_of,
    finite,
    hadamard,
    padded_cache,
    value_signs,
)
from sfi_compile.kernels.low_bit.encode import encode_block, open_write

_BLOCK, _LOWEST_LOGIT = tl.constexpr(BLOCK), tl.constexpr(LOWEST_LOGIT)
# As timed on an H100. From so many programs on, each has one warp.
_MANY_PROGRAMS, _TILE_PER_WARP = 128, 1024


@triton.jit
def _attend_to_edges(
    query: Query, edges: Cache, new: Cache, coded: Coded, batch: Batch, top: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """This program's softmax over the edges and a sink logit of `top`."""
    index, line = tl.program_id(0).to(tl.int64), tl.program_id(1) + tl.zeros([1], tl.int32)
    row, head = index // edges.H, index % edges.H
    length, origin = tl.load(batch.lengths + row), open_head(edges, tl.load(batch.slots + row), head)
    newest = length - 1 if batch.queries is None else length - tl.load(batch.queries + row) + line // query.G
    q = load_query(query, edges, index, line % query.G, line // query.G, line >= 0).to(tl.float32)
    softmax = top, tl.where(top > _LOWEST_LOGIT, 1.0, 0.0), tl.zeros([coded.SIZE_E], tl.float32)
    for first in tl.range(0, SINK + NEWEST, TILE, num_stages=1):
        positions, live = edge_positions(first + tl.arange(0, TILE), length, NEWEST)
        is_stored = live if new.k is None else live & (positions < length - 1)
        k, v = read(edges, origin, edge_places(coded, positions), is_stored)
        if new.k is not None:
            own_k, own_v = read(new, open_head(new, row, head), positions * 0, live & ~is_stored)
            k, v = k + own_k, v + own_v
        logits = capped(query, tl.sum(k.to(tl.float32) * q, 1) * query.scale)
        softmax = merged(softmax, tl.where(live & (positions <= newest), logits, float("-inf")), v.to(tl.float32))
    return softmax


@triton.jit
def _merge_with_edges(
    query: Query,
    edges: Cache,
    new: Cache,
    coded: Coded,
    batch: Batch,
    partials: Partials,
    output: tl.tensor,
    sinks: tl.tensor,
    sink_strides: tl.tuple,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    index, line, lines = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    if new.k is not None:
        lines -= 1
        if line == lines:
            own = open_write(coded, edges, new, batch, index, None)
            if own.stop > 0:
                encode_block(coded, edges, new, own, own.start // _BLOCK, own.stop > 0, 1)
            return
    row, query_head, sink = (
        index // edges.H,
        index % edges.H * query.G + line % query.G,
        tl.full([], _LOWEST_LOGIT, tl.float32),
    )
    if sinks is not None:
        sink = tl.maximum(sink, tl.load(sinks + row * sink_strides[0] + query_head * sink_strides[1]).to(tl.float32))
    edge_top, edge_total, exact = _attend_to_edges(query, edges, new, coded, batch, sink, TILE)
    signs, dims = value_signs(coded), tl.arange(0, coded.SIZE_E)

    await_inputs(OVERLAP)
    softmax = edge_top, edge_total, tl.zeros([coded.SIZE_E], tl.float32)
    top, total, rotated = merge_splits(softmax, partials, index, line, lines, dims, coded.SIZE_E, TILE)
    total = tl.maximum(total, 1.0)
    result = hadamard(rotated[None, :] / total) * signs + exact[None, :] * (tl.exp(edge_top - top) / total)
    targets = output + ((row * lines + line // query.G * query.G) * edges.H + query_head) * edges.E + dims[None, :]
    tl.store(targets, finite(coded, result), dims[None, :] < edges.E)


def merge_with_edges(attention: Attention, batch: Batch, partials: Partials) -> Tensor:
    coded, sinks, output = coded_of(attention.view), attention.sink_logits, output_of(attention)
    grid = len(partials.ranges), partials.outputs.shape[1] + (attention.new is not None)
    warps = 1 if grid[0] * grid[1] >= _MANY_PROGRAMS else 4
    _merge_with_edges[grid](
        query_of(attention), edges_of(attention.view), padded_cache(attention.new), coded, batch, partials, output,
        sinks=sinks, sink_strides=(0, 0) if sinks is None else sinks.stride(),
        TILE=min(_TILE_PER_WARP * warps // coded.widest, 32), num_warps=warps,
        **overlap_arguments(output.device),
    )  # fmt: skip
    return output
