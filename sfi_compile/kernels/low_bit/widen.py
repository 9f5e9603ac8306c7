"""Turns codes back into K and V: whole rows for prefill, or the edges of rows that have lost theirs."""

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels import low_bit
from sfi_compile.kernels.common.addressing import Cache, open_head, read, write
from sfi_compile.kernels.common.step import Batch
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.low_bit.addressing import (
    NEWEST,
    SINK,
    Coded,
    coded_of,
    decoded,
    edge_places,
    edge_positions,
    edges_of,
    open_codes,
    padded_cache,
)
from sfi_compile.kernels.low_bit.encode import open_write

_TILE_ELEMENTS = 4096


@triton.jit
def _widen(
    coded: Coded, edges: Cache, new: Cache, wide: Cache, batch: Batch, offsets: tl.tensor, TILE: tl.constexpr
) -> None:
    own = open_write(coded, edges, new, batch, tl.program_id(1), offsets)
    first, origin = tl.program_id(0) * TILE, open_head(wide, own.head.row, own.head.number)
    positions = first + tl.arange(0, TILE)
    is_edge = (positions < SINK) | (positions >= own.stop - NEWEST)
    if first < own.start:
        k, v = decoded(coded, own.head, tl.minimum(positions, own.start - 1))
        write(wide, origin, positions, (positions < own.start) & ~is_edge, k, v)
        if (first < SINK) | (first + TILE > own.stop - NEWEST):
            is_edge &= positions < own.start
            edge_k, edge_v = read(edges, own.edges, edge_places(coded, positions), is_edge)
            write(wide, origin, positions, is_edge, edge_k, edge_v)
    if (first + TILE > own.start) & (first < own.stop):
        is_new = (positions >= own.start) & (positions < own.stop)
        new_k, new_v = read(new, own.new, positions + own.shift, is_new)
        write(wide, origin, positions, is_new, new_k, new_v)


@triton.jit
def _restore_edges(coded: Coded, edges: Cache, batch: Batch, FIRST: tl.constexpr, TILE: tl.constexpr) -> None:
    row, head = tl.program_id(0) // edges.H, tl.program_id(0) % edges.H
    length = tl.load(batch.lengths + row)
    start = length if batch.queries is None else length - tl.load(batch.queries + row)
    if start > 0:
        numbers = FIRST + tl.arange(0, TILE)
        positions, exists = edge_positions(numbers, length, coded.RING)
        live = exists & (positions < start)
        k, v = decoded(coded, open_codes(coded, row, head), tl.where(live, positions, 0))
        write(edges, open_head(edges, tl.load(batch.slots + row), head), edge_places(coded, positions), live, k, v)


def widen(view: KVView, new: KVView, wide: KVView, batch: Batch, longest: int, offsets: Tensor | None = None) -> None:
    coded = coded_of(view)
    tile = _TILE_ELEMENTS // coded.widest
    _widen[(triton.cdiv(longest, tile), len(batch.lengths) * view.keys.shape[1])](
        coded, edges_of(view), padded_cache(new), padded_cache(wide), batch, offsets, TILE=tile, num_warps=4
    )


def restore_edges(view: KVView, batch: Batch, has_sink: bool) -> None:
    first = low_bit.SINK * has_sink
    _restore_edges[(len(batch.lengths) * view.keys.shape[1],)](
        coded_of(view), edges_of(view), batch,
        FIRST=first, TILE=triton.next_power_of_2(view.keys.shape[2] - first), num_warps=4,
    )  # fmt: skip
