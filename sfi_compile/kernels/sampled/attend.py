"""Draws and attends in one launch. A head's first programs read its sink and recent, and each other has a stratum.

A slow head has no strata, and all its programs share its whole row.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels import absent
from sfi_compile.kernels.attention import LOWEST_LOGIT, Attention
from sfi_compile.kernels.attention.softmax import (
    TILE_POSITIONS,
    Query,
    absorb,
    empty_softmax,
    in_path,
    lines_for,
    load_lines,
    query_of,
    tile_logits,
    tile_positions,
)
from sfi_compile.kernels.attention.split_kv import Partials, Share, allocate_partials, merge, store_partial
from sfi_compile.kernels.common.addressing import (
    Cache,
    cache_of,
    first_position,
    open_head,
    positions_of,
    read_codes,
    units_of,
)
from sfi_compile.kernels.common.overlap import overlap_arguments, register_limit, release_next
from sfi_compile.kernels.common.ptx import has_ptx
from sfi_compile.kernels.common.step import BLOCK, Batch, WorkItems
from sfi_compile.kernels.common.work_queue import item_at, my_turns
from sfi_compile.kernels.low_bit.addressing import NEWEST, SINK, Coded, coded_of, locate_codes, open_codes, tile_of
from sfi_compile.kernels.low_bit.merge import merge_with_edges
from sfi_compile.kernels.low_bit.softmax import absorb_codes, absorb_run, rotated_queries
from sfi_compile.kernels.sampled import SampledStep, Scratch, exact_items
from sfi_compile.kernels.sampled.constants import (
    GRANULE,
    PROGRAMS,
    SHORT_ROW,
    STRATUM,
    draw_bound,
    most_factor,
    strata_for,
)
from sfi_compile.kernels.sampled.draw import Stratum, draw_stratum, positions_in, stratum_of

_BLOCK, _GRANULE, _LOWEST_LOGIT = map(tl.constexpr, (BLOCK, GRANULE, LOWEST_LOGIT))
# As timed on an H100 and an H200.
_TILE, _REGISTERS = 32, 128
_QUEUED_REGISTERS = 96  # as many as the usual heads take without the loop over work items
_PLAIN_REGISTERS = 80  # for those heads with no page table, so that more programs fit beside the scan
_STAGES = 3
# Over codes, by the most work items of a step: warps, a tile's elements, stages and registers. Fewer warps repeat less
# of a tile's work, and more of them finish it sooner.
_CODED = {
    288: (8, 16384, 1, 128),
    660: (4, 4096, 3, 96),
    1152: (2, 2048, 2, 128),
    12288: (2, 2048, 1, 128),
    math.inf: (1, 2048, 1, 168),
}
_WIDE = {
    16: (4, 32, 3, 128),
    32: (4, 32, 2, 128),
    64: (4, 32, 3, 255),
    128: (8, 32, 2, 255),
}  # the same by lines, with a tile's positions
_QUEUED_ITEMS = 18  # a head's, as a guess, since one graph serves all lengths


class _Plan(NamedTuple):
    selects: Tensor
    offsets: Tensor
    sink: int
    recent: int
    selected: int
    most_factor: float
    exact_programs: int
    BLOCK_G: tl.constexpr
    BLOCK_N: tl.constexpr
    WIDTH: tl.constexpr  # of a partial result
    PTX: tl.constexpr
    STAGES: tl.constexpr
    ENTRIES: tl.constexpr  # the most positions of a stratum
    HALVINGS: tl.constexpr  # of that, for which the draw has cheaper code
    MOST_DRAWS: tl.constexpr  # of a stratum
    DRAW_BOUND: tl.constexpr


class _Turn(NamedTuple):
    """What one program reads: a stratum's draws, or its tiles of the positions that are not sampled."""

    item: tl.tuple
    length: tl.tensor  # up to its row's first token
    end: tl.tensor  # up to the last
    is_fast: tl.tensor
    exact: tl.tensor  # how many of its head's programs have no stratum
    offset: tl.tensor  # as in `Step`


@triton.jit
def _draw_among(
    sources: tl.tensor, stop: tl.tensor, scratch: Scratch, plan: _Plan, stratum: Stratum, ENTRIES: tl.constexpr
) -> tl.tensor:
    firsts, entries = positions_in(stratum, ENTRIES)
    halves = tl.load(sources + entries, firsts < stop, 0, cache_modifier=".cg")
    weights = (halves.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return draw_stratum(stratum, weights, plan.most_factor, scratch, plan.DRAW_BOUND, plan.PTX)


@triton.jit
def _draw(
    cache: Cache, scratch: Scratch, plan: _Plan, turn: _Turn, stratum: Stratum, OVERLAP: tl.constexpr
) -> tl.tensor:
    """Draws, and returns how many places to read. It waits only for its own head's scan."""
    index, stop = turn.item.index, turn.length - plan.recent
    if OVERLAP:
        while tl.atomic_add(scratch.scanned + index, 0, sem="acquire") < tl.minimum(stop, scratch.capacity):
            pass
    sources = scratch.weights + (index % cache.H * scratch.blocks + turn.offset) * _BLOCK
    entries, count = tl.cdiv(stop, stratum.count * _GRANULE) * _GRANULE, stratum.draws
    for halving in tl.static_range(plan.HALVINGS + 1):
        fits = True if halving == 0 else entries <= plan.ENTRIES >> halving
        if fits and (True if halving == plan.HALVINGS else entries > plan.ENTRIES >> halving + 1):
            count = _draw_among(sources, stop, scratch, plan, stratum, plan.ENTRIES >> halving)
    tl.atomic_add(scratch.reads, (count - stratum.draws).to(tl.int64), count < stratum.draws, sem="relaxed")
    tl.debug_barrier()
    return count


@triton.jit
def _causal(query: Query, plan: _Plan, turn: _Turn, logical: tl.tensor) -> tl.tensor:
    """What is added to the logits. It is not -inf, since a line may see nothing of a program's tiles."""
    if query.LINES > query.G:
        ends = turn.length + tl.arange(0, plan.BLOCK_G) // query.G
        return tl.where(logical[None, :] < ends[:, None], 0.0, _LOWEST_LOGIT)
    else:
        return 0.0


@triton.jit
def _attend_plain(
    query: Query,
    cache: Cache,
    batch: Batch,
    scratch: Scratch,
    plan: _Plan,
    turn: _Turn,
    stratum: Stratum,
    OVERLAP: tl.constexpr,
) -> tl.tuple:
    index, length, members = turn.item.index, turn.end, tl.arange(0, plan.BLOCK_G)
    origin, first = open_head(cache, index // cache.H, index % cache.H), first_position(batch, index // cache.H)
    q = load_lines(query, cache, index, members)
    key_unit, value_unit = units_of(cache, origin)
    if batch.ancestors is not None:
        ancestors = tl.load(batch.ancestors + (origin[2] * query.LINES + members) // query.G, members < query.LINES, 1)
    count = tl.where(turn.is_fast, plan.sink + plan.recent + (length - turn.length), length)
    is_stratum = turn.item.number >= turn.exact
    begin, stride = turn.item.number * plan.BLOCK_N, turn.exact * plan.BLOCK_N
    if is_stratum:
        begin, stride, count = 0, plan.BLOCK_N, _draw(cache, scratch, plan, turn, stratum, OVERLAP)

    release_next(OVERLAP)
    top, total, weighted = empty_softmax(plan.BLOCK_G, cache.BLOCK_E)
    for start in tl.range(begin, count, stride, num_stages=plan.STAGES):
        # Places past the end repeat the last, which costs less than masking the loads.
        places = tl.minimum(start + tl.arange(0, plan.BLOCK_N), count - 1)
        logical = tl.load(
            scratch.drawn + stratum.first + places,
            is_stratum,
            tl.where(places < plan.sink, places, places + length - count),
        )
        log_weights = tl.load(scratch.log_weights + stratum.first + places, is_stratum, 0.0)
        every = tl.full([plan.BLOCK_N], True, tl.int1)
        where = positions_of(batch, origin[2], first, logical, every)
        k, v = read_codes(cache, origin, where, every, q.dtype, ONCE=True)
        live = start + tl.arange(0, plan.BLOCK_N) < count
        logits = tile_logits(query, q, k, key_unit, origin, where, live) + log_weights[None, :]
        if batch.ancestors is not None:
            if not is_stratum:
                logits += tl.where(in_path(ancestors, logical - (turn.length - 1)), 0.0, _LOWEST_LOGIT)
        elif query.LINES > query.G:
            logits += _causal(query, plan, turn, logical)
        top, total, weighted = absorb(top, total, weighted, logits, v)
    return top, total, weighted * value_unit


@triton.jit
def _attend_codes(
    query: Query,
    cache: Cache,
    coded: Coded,
    scratch: Scratch,
    plan: _Plan,
    turn: _Turn,
    stratum: Stratum,
    OVERLAP: tl.constexpr,
) -> tl.tuple:
    """The same over codes, without the edges. The scan query has left the logits of the drawn positions' centres."""
    index, members, tile = turn.item.index, tl.arange(0, plan.BLOCK_G), tl.arange(0, plan.BLOCK_N)
    head, softmax = open_codes(coded, index // cache.H, index % cache.H), empty_softmax(plan.BLOCK_G, cache.BLOCK_E)
    q = rotated_queries(query, coded, head, load_lines(query, cache, index, members))
    if turn.item.number >= turn.exact:
        count = _draw(cache, scratch, plan, turn, stratum, OVERLAP)
        offsets = scratch.offsets + (head.number * scratch.blocks + turn.offset) * query.LINES
        offsets += tl.minimum(members, query.LINES - 1)[:, None]
        for start in tl.range(0, count, plan.BLOCK_N, num_stages=plan.STAGES):
            places = stratum.first + tl.minimum(start + tile, count - 1)
            drawn, log_weights = tl.load(scratch.drawn + places), tl.load(scratch.log_weights + places)
            terms = (
                tl.load(offsets + (drawn // _BLOCK * query.LINES)[None, :]),
                log_weights[None, :],
            )
            where, live = locate_codes(coded, head, drawn), (start + tile < count) & (drawn >= SINK)
            softmax = absorb_codes(softmax, query, coded, head, q, where, live, terms)
    else:
        end, stop = turn.end - NEWEST, tl.where(turn.is_fast, turn.length - plan.recent, 0)
        sink_tiles = tl.where(turn.is_fast & (plan.sink > SINK), tl.cdiv(plan.sink, plan.BLOCK_N), 0)
        skipped = tl.maximum(stop // plan.BLOCK_N - sink_tiles, 0)
        for number in tl.range(
            turn.item.number, tl.cdiv(end, plan.BLOCK_N) - skipped, turn.exact, num_stages=plan.STAGES
        ):
            first = (number + tl.where(number < sink_tiles, 0, skipped)) * plan.BLOCK_N
            run = first + tile
            is_read = (run >= SINK) & (run < end) & ((run < plan.sink) | (run >= stop))
            softmax = absorb_run(softmax, query, coded, head, q, first, is_read, _causal(query, plan, turn, run))
    return softmax


@triton.jit
def _attend_sampled(
    query: Query,
    cache: Cache,
    coded: Coded,
    batch: Batch,
    scratch: Scratch,
    plan: _Plan,
    partials: Partials,
    items: WorkItems,
    OVERLAP: tl.constexpr,
) -> None:
    """The draw and attention. All but the scan's weights is ready when it starts."""
    if coded.lines is not None:  # whose merge has work of its own to do meanwhile
        release_next(OVERLAP)
    turns = my_turns(items, cache.H)
    for number in tl.range(turns[0], turns[1], turns[2], num_stages=1, disable_licm=True):
        item, members = item_at(items, number, cache.H), tl.arange(0, plan.BLOCK_G)
        index, program, row = item.index, item.number, item.index // cache.H
        end, is_fast = tl.load(batch.lengths + row), tl.load(plan.selects + row) != 0
        length = end if batch.queries is None else end - tl.load(batch.queries + row) + 1
        stop = tl.maximum(length - plan.recent, 0)
        stratum = stratum_of(
            program - plan.exact_programs, index * scratch.width, stop, plan.selected, length, plan.MOST_DRAWS
        )
        exact = tl.where(is_fast, plan.exact_programs, item.count)
        used, turn = (
            tl.where(is_fast, exact + stratum.count, exact),
            _Turn(item, length, end, is_fast, exact, tl.load(plan.offsets + row)),
        )
        if program < used:
            if coded.lines is None:
                softmax = _attend_plain(query, cache, batch, scratch, plan, turn, stratum, OVERLAP)
            else:
                softmax = _attend_codes(query, cache, coded, scratch, plan, turn, stratum, OVERLAP)
            share = Share(index, is_fast, program, program, item.first, item.first + used, used)
            lines = (item.first + program) * query.LINES + members
            store_partial(partials, share, lines, members < query.LINES, softmax, plan.WIDTH)


class _Launch(NamedTuple):
    warps: int
    tile: int
    stages: int
    registers: int
    programs: int  # the most, with a work queue


def _launch_of(attention: Attention, step: SampledStep, coded: Coded, items: int) -> _Launch:
    view, lines = attention.view, lines_for(attention)
    if attention.query.shape[2] > 1 and lines > 8:
        warps, tile, stages, registers = next(own for most, own in _WIDE.items() if lines <= most)
        return _Launch(warps, min(tile, tile_positions(attention) * 2), stages, registers, PROGRAMS)
    if view.codes is not None:
        # Wider heads, larger groups and float32 need more registers than one warp has.
        is_usual = coded.PTX.value and lines * coded.widest <= 1024 and coded.widest <= 128
        items = step.head_count * (items if step.queue is None else _QUEUED_ITEMS)
        warps, elements, stages, registers = next(own for most, own in _CODED.items() if items <= most)
        warps, elements, stages, registers = (warps, elements, stages, registers) if is_usual else (4, 4096, 2, 168)
        return _Launch(warps, tile_of(coded, elements), stages, registers, PROGRAMS * max(4 // warps, 1) ** 2)
    is_usual = tile_positions(attention) == TILE_POSITIONS
    registers = _QUEUED_REGISTERS if step.queue is not None and is_usual else _REGISTERS
    if is_usual and view.pages is None and view.scales is None:
        registers = _PLAIN_REGISTERS
    return _Launch(4, min(tile_positions(attention), _TILE), _STAGES, registers, PROGRAMS)


def attend_sampled(attention: Attention, step: SampledStep) -> Tensor:
    budget, device, head_count = step.budget, step.shape.device, step.head_count
    exact, fewest_strata = exact_items(budget), triton.cdiv(budget.selected, step.most_draws)
    view, coded, capacity = attention.view, coded_of(attention.view), step.shape.capacity
    strata = max(strata_for(stop, budget.selected, step.most_draws) for stop in (capacity, min(capacity, SHORT_ROW)))
    grid = exact + strata, head_count
    launch = _launch_of(attention, step, coded, grid[0])
    width = coded.SIZE_E.value if view.codes else view.values.shape[3]
    if step.queue is None:
        partials, items = allocate_partials(attention, grid[0] * grid[1], width), absent(WorkItems)
    else:
        partials = Partials(step.queue.outputs, step.queue.log_sums, step.reads.new_empty(head_count, 2))
        grid, items = (min(launch.programs, grid[0] * grid[1]), 1), step.queue.attend
    is_narrow = triton.cdiv(capacity, GRANULE * max(fewest_strata, 1)) * GRANULE <= STRATUM // 2
    sizes = (
        STRATUM // (1 + is_narrow),
        max(2 // launch.warps - is_narrow, 0),
        step.most_draws,
        draw_bound(step.most_draws),
    )
    constants = lines_for(attention), launch.tile, width, has_ptx(device), launch.stages, *sizes
    limits = budget.sink, budget.recent, budget.selected, most_factor(budget.tolerance), exact
    plan = _Plan._make((step.selects, step.offsets, *limits, *map(tl.constexpr, constants)))
    _attend_sampled[grid](
        query_of(attention, attention.lines), cache_of(view), coded, step.fed, step.scratch, plan, partials, items,
        num_warps=launch.warps, **register_limit(device, launch.registers), **overlap_arguments(device),
    )  # fmt: skip
    return merge(attention, partials) if view.codes is None else merge_with_edges(attention, step.fed, partials)
