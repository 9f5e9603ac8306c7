"""Fast and slow heads in one launch. A second kernel merges each head's parts."""

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels import absent
from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.attention.parts import (
    Parts,
    allocate_parts,
    merge,
    pick,
    programs_for,
    resident_programs,
    share_out,
    store_part,
)
from sfi_compile.kernels.attention.sampled import attend_sampled
from sfi_compile.kernels.attention.softmax import (
    TILE_POSITIONS,
    Query,
    absorb,
    empty_softmax,
    load_query,
    norms_of,
    query_of,
    tile_logits,
    tile_positions,
)
from sfi_compile.kernels.draw.kernel import kept_before
from sfi_compile.kernels.overlap import Upcoming, await_inputs, overlap_arguments, prefetch, register_limit, upcoming_of
from sfi_compile.kernels.step import BLOCK, Batch, Evidence, Heads, Step
from sfi_compile.kernels.view.kernel import (
    Cache,
    cache_of,
    first_position,
    open_head,
    positions_of,
    read_codes,
    tile_side,
    units_of,
)

# As timed on an H100 for heads of 128 16-bit elements, with the Selector running beside.
PROGRAMS_PER_SM = 3
_REGISTERS = 128  # leaves a quarter of a multiprocessor's to the Selector, which otherwise falls layers behind
_PAGED_REGISTERS = 168  # the most with which all programs fit; look-ups would take a few more
_BLOCK = tl.constexpr(BLOCK)


@triton.jit(do_not_specialize=["head_count", "sink", "selected", "recent"])
def _attend(
    query: Query,
    cache: Cache,
    packed: Cache,
    batch: Batch,
    heads: Heads,
    parts: Parts,
    evidence: Evidence,
    upcoming: Upcoming,
    slow: tl.tensor,
    offsets: tl.tensor,
    head_count: tl.tensor,
    sink: tl.tensor,
    selected: tl.tensor,
    recent: tl.tensor,
    FAST: tl.constexpr,
    ONLY: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A head's tiles are its kept ones, then its recent ones. A slow head keeps none, and takes all for recent.

    But with `recent`, a slow head has just selected from the sketch, and only so many of its positions are recent.
    """
    every_head, program = tl.arange(0, BLOCK_HEADS), tl.program_id(0)
    exists = every_head < head_count
    lengths = tl.load(batch.lengths + every_head // cache.H, exists, 0)
    slots = tl.load(batch.slots + every_head // cache.H, exists, 0)
    await_inputs(OVERLAP)
    flags, starts = tl.load(slow + every_head, exists, 0), tl.zeros([BLOCK_HEADS], tl.int32)
    if FAST:
        starts = tl.load(heads.recent_start + slots * cache.H + every_head % cache.H, lengths > 0, 0)
        starts = tl.where(flags == 0, starts, 0 if recent is None else lengths - recent)
        if parts.far is None:  # a head that leaves nothing out needs no look-ups
            starts = tl.where(starts > sink + selected, starts, 0)
    if ONLY is not None:
        exists &= flags == ONLY
    head_tiles = tl.cdiv(kept_before(starts, sink, selected, heads), BLOCK_N) + tl.cdiv(lengths - starts, BLOCK_N)
    # An empty row still gets a tile, so that some program writes its result.
    share = share_out(tl.where(exists, tl.maximum(head_tiles, 1), 0), program, tl.num_programs(0) - head_count)
    if program >= share.all_parts:
        return

    row, head, members = share.index // cache.H, share.index % cache.H, tl.arange(0, BLOCK_G)
    slot, length, is_slow = pick(slots, share.is_mine), pick(lengths, share.is_mine), pick(flags, share.is_mine) != 0
    start = pick(starts, share.is_mine) if FAST else 0
    origin, first = open_head(cache, row, head), first_position(batch, row)
    q = load_query(query, cache, share.index, members, 0, members < query.G)
    key_unit, value_unit = units_of(cache, origin)
    own, kept_count = (slot * cache.H + head) * heads.width, kept_before(start, sink, selected, heads)
    kept_tiles, recent_tiles = tl.cdiv(kept_count, BLOCK_N), tl.cdiv(length - start, BLOCK_N)
    if evidence.logits is not None:
        offset = tl.load(offsets + row).to(tl.int64) * _BLOCK
    top, total, weighted = empty_softmax(BLOCK_G, cache.BLOCK_E)
    far = tl.zeros([BLOCK_G], tl.float32)

    # Unrolled into loops for each case: a look-up inside them would slow down rows without holes.
    for HOLES in tl.static_range(1 if batch.positions is None else 2):
        if (first < 0) == HOLES:
            # Each look-up takes a stage of its own.
            if FAST:
                for tile in tl.range(
                    share.first_tile,
                    tl.minimum(share.end_tile, kept_tiles),
                    num_stages=2 if packed.k is not None else 3 + HOLES + (cache.pages is not None),
                ):
                    places = tile * BLOCK_N + tl.arange(0, BLOCK_N)
                    live = places < kept_count
                    where = positions_of(batch, row, first, tl.load(heads.kept + own + places, live, 0), live, HOLES)
                    if packed.k is None:
                        k, v = read_codes(cache, origin, where, live, q.dtype)
                    else:
                        k, v = read_codes(packed, open_head(packed, slot, head), places, live, q.dtype)
                    logits = tile_logits(query, q, k, key_unit if packed.k is None else 1.0, origin, where, live)
                    if heads.boosts is not None:
                        logits += tl.load(heads.boosts + own + places, live, 0.0)[None, :]
                    top, total, weighted, weights, shrink = absorb(top, total, weighted, logits, v)
                    if parts.far is not None:
                        far = far * shrink + tl.sum(tl.where(places[None, :] >= sink, weights, 0.0), 1)
                if packed.k is not None:  # whose copies hold their units
                    weighted /= value_unit

            for tile in tl.range(
                tl.maximum(share.first_tile - kept_tiles, 0),
                tl.minimum(share.end_tile - kept_tiles, recent_tiles),
                num_stages=2 + (cache.pages is not None),
            ):
                places = tile * BLOCK_N + tl.arange(0, BLOCK_N)
                live = start + places < length
                where = positions_of(batch, row, first, start + places, live, HOLES)
                k, v = read_codes(cache, origin, where, live, q.dtype)
                logits = tile_logits(query, q, k, key_unit, origin, where, live)
                if evidence.logits is not None:
                    targets = evidence.logits + (head * query.G + members[:, None]) * evidence.size + offset
                    is_wanted = is_slow & (members[:, None] < query.G)
                    tl.store(targets + places[None, :], logits, is_wanted, eviction_policy="evict_last")
                    if evidence.key_norms is not None:
                        norms = norms_of(k) * key_unit
                        tl.store(evidence.key_norms + head * evidence.size + offset + places, norms, is_slow)
                top, total, weighted, weights, shrink = absorb(top, total, weighted, logits, v)
                if parts.far is not None:
                    far *= shrink

    store_part(
        parts, share, program * query.G + members, members < query.G, (top, total, weighted * value_unit), cache.E
    )
    if parts.far is not None:
        tl.store(parts.far + program * query.G + members, far / tl.maximum(total, 1.0), members < query.G)
    if upcoming.weight is not None:
        prefetch(upcoming, share.all_parts, program)


def attend(attention: Attention, step: Step, evidence: Evidence | None) -> Tensor:
    if step.weighed is not None:
        return attend_sampled(attention, step, step.weighed)
    if step.policy.far_limit is None:
        return _launch(attention, step, evidence)
    # The far guard judges by the fast result, so the slow heads are known only after it.
    return _launch(attention, step, evidence, only=1, output=_launch(attention, step, None, only=0))


def _launch(
    attention: Attention, step: Step, evidence: Evidence | None, only: int | None = None, output: Tensor | None = None
) -> Tensor:
    query, cache, policy, device = query_of(attention), cache_of(attention.view), step.policy, attention.query.device
    parts = allocate_parts(
        attention, programs_for(step.slow.numel(), resident_programs(device, PROGRAMS_PER_SM)), far=only == 0
    )
    block_g, block_n = tile_side(attention.group), tile_positions(attention)
    if policy.is_dense and attention.view.keys.itemsize == 1 and attention.view.pages is None:
        block_n *= 2  # as many bytes
    # Wider elements or tiles would spill under the limit, and with a group of four it costs more than it saves.
    is_narrow = attention.query.element_size() == 2 and block_n == TILE_POSITIONS and not query.BIAS_PER_HEAD
    limit = register_limit(device, _REGISTERS) if is_narrow and evidence is not None and attention.group <= 2 else {}
    if is_narrow and attention.view.pages is not None:
        limit = register_limit(device, _PAGED_REGISTERS)
    _attend[(len(parts.outputs),)](
        query, cache, cache_of(step.packed), step.batch, step.heads, parts, evidence or absent(Evidence),
        upcoming=upcoming_of(None if only == 0 else attention.upcoming), slow=step.slow, offsets=step.offsets,
        head_count=len(parts.ranges), sink=policy.sink, selected=policy.selected,
        recent=policy.recent if policy.bits else None,
        FAST=not policy.is_dense and only != 1, ONLY=only,
        BLOCK_G=block_g, BLOCK_N=block_n,
        BLOCK_HEADS=max(32, triton.next_power_of_2(len(parts.ranges))),
        num_warps=4, num_stages=2, **limit, **overlap_arguments(device),
    )  # fmt: skip
    return merge(attention, step, parts, evidence, only, output)
