"""Draws and attends in one launch. A head's first programs read its sink and recent, and each other has a stratum.

A head that is not slow has no strata, and all its programs share its whole row.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels import absent
from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.attention.parts import Parts, Share, allocate_parts, merge, store_part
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
from sfi_compile.kernels.draw import GRANULE, MOST_DRAWS, STRATUM, most_strata
from sfi_compile.kernels.draw.kernel import draw_stratum, pieces_of, stratum_of
from sfi_compile.kernels.overlap import overlap_arguments, register_limit, release_next
from sfi_compile.kernels.pieces import PROGRAMS, Pieces, exact_pieces
from sfi_compile.kernels.pieces.turns import my_turns, piece_at
from sfi_compile.kernels.ptx import has_ptx
from sfi_compile.kernels.scan import most_factor
from sfi_compile.kernels.sketch import Aim
from sfi_compile.kernels.step import BLOCK, Batch, Heads, Step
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

_BLOCK = tl.constexpr(BLOCK)
# As timed on an H100 and an H200.
_TILE, _REGISTERS = 32, 128
_DEALT_REGISTERS = 96  # as many as the usual heads take without the loop over pieces
_PLAIN_REGISTERS = 80  # for those heads with no page table, so that more programs fit beside the scan
_STAGES = tl.constexpr(3)


class _Plan(NamedTuple):
    slow: Tensor
    offsets: Tensor
    sink: int
    recent: int
    selected: int
    most_factor: float
    exact_programs: int
    BLOCK_G: tl.constexpr
    BLOCK_N: tl.constexpr
    PTX: tl.constexpr
    ENTRIES: tl.constexpr  # the most ranks of a stratum


@triton.jit
def _attend_sampled(
    query: Query,
    cache: Cache,
    batch: Batch,
    heads: Heads,
    aim: Aim,
    plan: _Plan,
    parts: Parts,
    pieces: Pieces,
    OVERLAP: tl.constexpr,
) -> None:
    """Earlier kernels have waited for all but the scan's weights, and it waits for those a head at a time."""
    turns = my_turns(pieces, cache.H)
    for turn in tl.range(turns[0], turns[1], turns[2], num_stages=1, disable_licm=True):
        piece, members = piece_at(pieces, turn, cache.H), tl.arange(0, plan.BLOCK_G)
        index, program, row, head = piece.index, piece.number, piece.index // cache.H, piece.index % cache.H
        length, is_slow = tl.load(batch.lengths + row), tl.load(plan.slow + index) != 0
        own, offset = tl.load(batch.slots + row).to(tl.int64) * cache.H + head, tl.load(plan.offsets + row)
        origin, first = open_head(cache, row, head), first_position(batch, row)
        q = load_query(query, cache, index, members, 0, members < query.G)
        key_unit, value_unit = units_of(cache, origin)
        stop = tl.maximum(length - plan.recent, 0)
        stratum = stratum_of(program - plan.exact_programs, own * heads.width + plan.sink, stop, plan.selected, length)
        exact = tl.where(is_slow, plan.exact_programs, piece.count)
        count = tl.where(is_slow, plan.sink + plan.recent, length)
        used = tl.where(is_slow, exact + stratum.count, exact)
        if program < used:
            begin, stride, is_stratum = program * plan.BLOCK_N, exact * plan.BLOCK_N, program >= exact
            if is_stratum:
                if OVERLAP:
                    while tl.atomic_add(aim.scanned + index, 0, sem="acquire") < tl.minimum(stop, aim.capacity):
                        pass
                firsts, entries = pieces_of(stratum, plan.ENTRIES)
                sources = aim.weights + (head * aim.blocks + offset) * _BLOCK + entries
                halves = tl.load(sources, firsts < stop, 0, cache_modifier=".cg")
                weights = (halves.to(tl.int32) << 16).to(tl.float32, bitcast=True)
                begin, stride, count = (
                    0,
                    plan.BLOCK_N,
                    draw_stratum(stratum, weights, plan.most_factor, heads, plan.PTX),
                )
                tl.atomic_add(aim.reads, (count - stratum.draws).to(tl.int64), count < stratum.draws, sem="relaxed")
                tl.debug_barrier()

            release_next(OVERLAP)
            top, total, weighted = empty_softmax(plan.BLOCK_G, cache.BLOCK_E)
            for start in tl.range(begin, count, stride, num_stages=_STAGES):
                # Places past the end repeat the last, which costs less than masking the loads.
                places = tl.minimum(start + tl.arange(0, plan.BLOCK_N), count - 1)
                ranks = tl.load(
                    heads.kept + stratum.first + places,
                    is_stratum,
                    tl.where(places < plan.sink, places, places + length - count),
                )
                boosts = tl.load(heads.boosts + stratum.first + places, is_stratum, 0.0)
                every = tl.full([plan.BLOCK_N], True, tl.int1)
                where = positions_of(batch, row, first, ranks, every)
                k, v = read_codes(cache, origin, where, every, q.dtype, ONCE=True)
                live = start + tl.arange(0, plan.BLOCK_N) < count
                logits = tile_logits(query, q, k, key_unit, origin, where, live) + boosts[None, :]
                top, total, weighted, _, _ = absorb(top, total, weighted, logits, v)

            share = Share(index, is_slow, program, program, piece.first, piece.first + used, used)
            lines = (piece.first + program) * query.G + members
            store_part(parts, share, lines, members < query.G, (top, total, weighted * value_unit), cache.E)


def attend_sampled(attention: Attention, step: Step, aim: Aim) -> Tensor:
    policy, device, head_count = step.policy, step.slow.device, step.slow.numel()
    exact, fewest_strata = exact_pieces(policy), triton.cdiv(policy.selected, MOST_DRAWS)
    grid = exact + most_strata(aim.capacity, policy.selected), head_count
    if step.deal is None:
        parts, pieces = allocate_parts(attention, grid[0] * grid[1]), absent(Pieces)
    else:
        parts = Parts(step.deal.outputs, step.deal.log_sums, None, step.slow.new_empty(head_count, 2))
        grid, pieces = (min(PROGRAMS, grid[0] * grid[1]), 1), step.deal.attend
    is_narrow = triton.cdiv(aim.capacity, GRANULE * max(fewest_strata, 1)) * GRANULE <= STRATUM // 2
    tile = min(tile_positions(attention), _TILE)
    is_usual = tile_positions(attention) == TILE_POSITIONS
    registers = _DEALT_REGISTERS if step.deal is not None and is_usual else _REGISTERS
    if is_usual and attention.view.pages is None and attention.view.scales is None:
        registers = _PLAIN_REGISTERS
    constants = tile_side(attention.group), tile, has_ptx(device), STRATUM // (1 + is_narrow)
    limits = policy.sink, policy.recent, policy.selected, most_factor(policy.tolerance), exact
    plan = _Plan._make((step.slow, step.offsets, *limits, *map(tl.constexpr, constants)))
    _attend_sampled[grid](
        query_of(attention), cache_of(attention.view), step.batch, step.heads, aim, plan, parts, pieces,
        num_warps=4, **register_limit(device, registers), **overlap_arguments(device),
    )  # fmt: skip
    return merge(attention, step, parts)
