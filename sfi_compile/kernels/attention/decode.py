"""Attention for one token a row, over everything or over a subset, in one launch. A second merges the splits."""

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels import absent
from sfi_compile.kernels.attention import Attention, Subset
from sfi_compile.kernels.attention.softmax import (
    TILE_POSITIONS,
    Query,
    absorb,
    empty_softmax,
    load_query,
    query_of,
    tile_logits,
    tile_positions,
)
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
    tile_side,
    units_of,
)
from sfi_compile.kernels.common.overlap import (
    Upcoming,
    await_inputs,
    overlap_arguments,
    prefetch,
    register_limit,
    upcoming_of,
)
from sfi_compile.kernels.common.step import BLOCK, Batch
from sfi_compile.kernels.common.view import KVView

# As timed on an H100 for heads of 128 16-bit elements, with the Selector running beside.
PROGRAMS_PER_SM = 3
_REGISTERS = 128  # leaves a quarter of a multiprocessor's to the Selector, which otherwise falls layers behind
_PAGED_REGISTERS = 168  # the most with which all programs fit; look-ups would take a few more
_BLOCK = tl.constexpr(BLOCK)


@triton.jit(do_not_specialize=["head_count"])
def _attend(
    query: Query,
    cache: Cache,
    packed: Cache,
    batch: Batch,
    subset: Subset,
    partials: Partials,
    upcoming: Upcoming,
    head_count: tl.tensor,
    BLOCK_G: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A head's tiles are its kept ones, then its recent ones. A slow head keeps none, and takes all for recent."""
    every_head, program = tl.arange(0, BLOCK_HEADS), tl.program_id(0)
    exists = every_head < head_count
    lengths = tl.load(batch.lengths + every_head // cache.H, exists, 0)
    await_inputs(OVERLAP)
    head_tiles = tl.cdiv(lengths, BLOCK_N)
    if subset.kept is not None:
        starts = tl.load(subset.recent_starts + every_head // cache.H, exists, 0)
        head_tiles = tl.cdiv(tl.minimum(starts, subset.most_kept), BLOCK_N) + tl.cdiv(lengths - starts, BLOCK_N)
    # An empty row still gets a tile, so that some program writes its result.
    share = share_out(tl.where(exists, tl.maximum(head_tiles, 1), 0), program, tl.num_programs(0) - head_count)
    if program >= share.all_splits:
        return

    row, head, members = share.index // cache.H, share.index % cache.H, tl.arange(0, BLOCK_G)
    origin, first = open_head(cache, row, head), first_position(batch, row)
    length, start, kept_tiles = pick(lengths, share.is_mine), 0, 0
    if subset.kept is not None:
        start, slot = pick(starts, share.is_mine), tl.load(batch.slots + row).to(tl.int64)
        kept, kept_count = subset.kept + (slot * cache.H + head) * subset.width, tl.minimum(start, subset.most_kept)
        selects, offset = tl.load(subset.selects + row) != 0, tl.load(subset.offsets + row).to(tl.int64) * _BLOCK
        kept_tiles = tl.cdiv(kept_count, BLOCK_N)
    q = load_query(query, cache, share.index, members, 0, members < query.G)
    key_unit, value_unit = units_of(cache, origin)
    top, total, weighted = empty_softmax(BLOCK_G, cache.BLOCK_E)

    # Unrolled into loops for each case: a look-up inside them would slow down rows without holes.
    for HOLES in tl.static_range(1 if batch.positions is None else 2):
        if (first < 0) == HOLES:
            # Each look-up takes a stage of its own.
            if subset.kept is not None:
                for tile in tl.range(
                    share.first_tile,
                    tl.minimum(share.end_tile, kept_tiles),
                    num_stages=2 if packed.k is not None else 3 + HOLES + (cache.pages is not None),
                ):
                    places = tile * BLOCK_N + tl.arange(0, BLOCK_N)
                    live = places < kept_count
                    where = positions_of(batch, row, first, tl.load(kept + places, live, 0), live, HOLES)
                    if packed.k is None:
                        k, v = read_codes(cache, origin, where, live, q.dtype)
                    else:
                        k, v = read_codes(packed, open_head(packed, slot, head), places, live, q.dtype)
                    logits = tile_logits(query, q, k, key_unit if packed.k is None else 1.0, origin, where, live)
                    top, total, weighted = absorb(top, total, weighted, logits, v)
                if packed.k is not None:  # whose copies hold their units
                    weighted /= value_unit

            for tile in tl.range(
                tl.maximum(share.first_tile - kept_tiles, 0),
                tl.minimum(share.end_tile - kept_tiles, tl.cdiv(length - start, BLOCK_N)),
                num_stages=2 + (cache.pages is not None),
            ):
                places = tile * BLOCK_N + tl.arange(0, BLOCK_N)
                live = start + places < length
                where = positions_of(batch, row, first, start + places, live, HOLES)
                k, v = read_codes(cache, origin, where, live, q.dtype)
                logits = tile_logits(query, q, k, key_unit, origin, where, live)
                if subset.kept is not None:
                    targets = subset.logits + (head * query.G + members[:, None]) * subset.size + offset
                    is_wanted = selects & (members[:, None] < query.G)
                    tl.store(targets + places[None, :], logits, is_wanted, eviction_policy="evict_last")
                    norms = tl.sqrt(tl.sum(k.to(tl.float32) * k.to(tl.float32), 1)) * key_unit
                    tl.store(subset.key_norms + head * subset.size + offset + places, norms, selects)
                top, total, weighted = absorb(top, total, weighted, logits, v)

    softmax = top, total, weighted * value_unit
    store_partial(partials, share, program * query.G + members, members < query.G, softmax, cache.E)
    if upcoming.weight is not None:
        prefetch(upcoming, share.all_splits, program)


def attend(attention: Attention, batch: Batch, subset: Subset | None = None, packed: KVView | None = None) -> Tensor:
    query, view, device = query_of(attention), attention.view, attention.query.device
    head_count = len(attention.query) * view.keys.shape[1]
    partials = allocate_partials(attention, programs_for(head_count, resident_programs(device, PROGRAMS_PER_SM)))
    block_n = tile_positions(attention)
    if subset is None and view.keys.itemsize == 1 and view.pages is None:
        block_n *= 2  # as many bytes
    # Wider elements or tiles would spill under the limit, and with a group of four it costs more than it saves.
    is_narrow = attention.query.element_size() == 2 and block_n == TILE_POSITIONS and not query.BIAS_PER_HEAD
    limit = register_limit(device, _REGISTERS) if is_narrow and subset is not None and attention.group <= 2 else {}
    if is_narrow and view.pages is not None:
        limit = register_limit(device, _PAGED_REGISTERS)
    _attend[(len(partials.outputs),)](
        query, cache_of(view), cache_of(packed), batch, subset or absent(Subset), partials,
        upcoming_of(attention.upcoming), head_count, BLOCK_G=tile_side(attention.group), BLOCK_N=block_n,
        BLOCK_HEADS=max(32, triton.next_power_of_2(head_count)),
        num_warps=4, num_stages=2, **limit, **overlap_arguments(device),
    )  # fmt: skip
    return merge(attention, partials)
