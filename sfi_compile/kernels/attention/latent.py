"""Dense attention to a latent store: all query heads share one key, whose first elements are also the value.

A program reads a split of a row once, for many query heads. The view's one head may pose as several. It takes one
token a row, and no bias.
"""

from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels import is_hopper
from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.attention.softmax import Query, absorb, capped, empty_softmax, query_of
from sfi_compile.kernels.attention.split_kv import (
    Partials,
    allocate_partials,
    merge,
    pick,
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
from sfi_compile.kernels.common.step import Batch


class _Launch(NamedTuple):
    query_heads: int  # of a program
    tile: int
    warps: int
    programs: int  # a multiprocessor


# As timed on an H100. The second needs Hopper's shared memory.
_NARROW, _WIDE = _Launch(16, 32, 4, 2), _Launch(64, 64, 8, 1)
_WIDE_SIZES = 512, 64  # the most of the value, and of the rest of the key


@triton.jit
def _query_part(query: Query, lines: tl.tensor, live: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    dims = tl.arange(0, BLOCK)[None, :]
    return tl.load(lines[:, None] + dims * query.element, live[:, None] & (dims < COUNT), 0.0)


@triton.jit(do_not_specialize=["rows"])
def _attend_latent(
    query: Query,
    cache: Cache,
    batch: Batch,
    partials: Partials,
    rows: tl.tensor,
    BLOCK_G: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """The keys of `cache` are only the elements that follow the value."""
    every_row, program = tl.arange(0, BLOCK_ROWS), tl.program_id(1)
    lengths = tl.load(batch.lengths + every_row, every_row < rows, 0)
    tiles = tl.where(every_row < rows, tl.maximum(tl.cdiv(lengths, BLOCK_N), 1), 0)
    share = share_out(tiles, program, tl.num_programs(1) - rows)
    if program >= share.all_splits:
        return
    row, length, members = share.index, pick(lengths, share.is_mine), tl.program_id(0) * BLOCK_G + tl.arange(0, BLOCK_G)
    start, head = open_head(cache, row, row * 0)[1], row * 0
    origin, first = (start + cache.E * cache.k_element, start, row, head), first_position(batch, row)
    lines, exists, unit = (
        query.data + row * query.row + members * query.head,
        members < query.G,
        units_of(cache, origin)[0],
    )
    q = _query_part(query, lines, exists, cache.E, cache.BLOCK_E)
    q_rest = _query_part(query, lines + cache.E * query.element, exists, cache.D, cache.BLOCK_D)
    top, total, weighted = empty_softmax(BLOCK_G, cache.BLOCK_E)
    for tile in range(share.first_tile, tl.minimum(share.end_tile, tl.cdiv(length, BLOCK_N))):
        logical = tile * BLOCK_N + tl.arange(0, BLOCK_N)
        live = logical < length
        rest, v = read_codes(cache, origin, positions_of(batch, row, first, logical, live), live, q.dtype)
        products = tl.dot(q_rest, tl.trans(rest), input_precision="ieee")
        products = tl.dot(q, tl.trans(v), products, input_precision="ieee")
        logits = tl.where(live[None, :], capped(query, products * (query.scale * unit)), float("-inf"))
        top, total, weighted = absorb(top, total, weighted, logits, v)
    store_partial(partials, share, program * query.G + members, exists, (top, total, weighted * unit), cache.E)


def attend_latent(attention: Attention, batch: Batch) -> Tensor:
    view, query, size = attention.view, attention.query, attention.view.values.shape[3]
    fits = (
        is_hopper(query.device)
        and query.itemsize == 2
        and size <= _WIDE_SIZES[0]
        and query.shape[3] - size <= _WIDE_SIZES[1]
    )
    launch = _WIDE if fits and 2 * query.shape[1] > _WIDE.query_heads else _NARROW
    attention = replace(attention, view=replace(view, keys=view.keys[:, :1, :, size:], values=view.values[:, :1]))
    rows, blocks = len(query), triton.cdiv(attention.group, launch.query_heads)
    resident = max(resident_programs(query.device, launch.programs) // blocks, 1)
    partials = allocate_partials(attention, programs_for(rows, resident))
    _attend_latent[(blocks, len(partials.outputs))](
        query_of(attention), cache_of(attention.view), batch, partials, rows=rows, BLOCK_G=launch.query_heads,
        BLOCK_N=launch.tile, BLOCK_ROWS=max(32, triton.next_power_of_2(rows)), num_warps=launch.warps, num_stages=2,
    )  # fmt: skip
    return merge(attention, partials)
