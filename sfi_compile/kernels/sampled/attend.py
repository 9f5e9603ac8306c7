"""Draws and attends in one launch. A head's first programs read its sink and recent, and each other has a stratum.

A slow head has no strata, and all its programs share its whole row.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels import absent
from sfi_compile.kernels.attention import Attention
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
from sfi_compile.kernels.attention.split_kv import Partials, Share, allocate_partials, merge, store_partial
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
from sfi_compile.kernels.common.overlap import overlap_arguments, register_limit, release_next
from sfi_compile.kernels.common.ptx import has_ptx
from sfi_compile.kernels.common.step import BLOCK, Batch, WorkItems
from sfi_compile.kernels.common.work_queue import item_at, my_turns
from sfi_compile.kernels.sampled import SampledStep, Scratch, exact_items
from sfi_compile.kernels.sampled.constants import (
    GRANULE,
    MOST_DRAWS,
    PROGRAMS,
    SHORT_ROW,
    STRATUM,
    most_factor,
    strata_for,
)
from sfi_compile.kernels.sampled.draw import draw_stratum, positions_in, stratum_of

_BLOCK = tl.constexpr(BLOCK)
# As timed on an H100 and an H200.
_TILE, _REGISTERS = 32, 128
_QUEUED_REGISTERS = 96  # as many as the usual heads take without the loop over work items
_PLAIN_REGISTERS = 80  # for those heads with no page table, so that more programs fit beside the scan
_STAGES = tl.constexpr(3)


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
    PTX: tl.constexpr
    ENTRIES: tl.constexpr  # the most positions of a stratum


@triton.jit
def _attend_sampled(
    query: Query,
    cache: Cache,
    batch: Batch,
    scratch: Scratch,
    plan: _Plan,
    partials: Partials,
    items: WorkItems,
    OVERLAP: tl.constexpr,
) -> None:
    """The draw and attention. It waits only for the scan's weights, a head at a time; all else is ready."""
    turns = my_turns(items, cache.H)
    for turn in tl.range(turns[0], turns[1], turns[2], num_stages=1, disable_licm=True):
        item, members = item_at(items, turn, cache.H), tl.arange(0, plan.BLOCK_G)
        index, program, row, head = item.index, item.number, item.index // cache.H, item.index % cache.H
        length, is_fast = tl.load(batch.lengths + row), tl.load(plan.selects + row) != 0
        offset = tl.load(plan.offsets + row)
        origin, first = open_head(cache, row, head), first_position(batch, row)
        q = load_query(query, cache, index, members, 0, members < query.G)
        key_unit, value_unit = units_of(cache, origin)
        stop = tl.maximum(length - plan.recent, 0)
        stratum = stratum_of(program - plan.exact_programs, index * scratch.width, stop, plan.selected, length)
        exact = tl.where(is_fast, plan.exact_programs, item.count)
        count = tl.where(is_fast, plan.sink + plan.recent, length)
        used = tl.where(is_fast, exact + stratum.count, exact)
        if program < used:
            begin, stride, is_stratum = program * plan.BLOCK_N, exact * plan.BLOCK_N, program >= exact
            if is_stratum:
                if OVERLAP:
                    while tl.atomic_add(scratch.scanned + index, 0, sem="acquire") < tl.minimum(stop, scratch.capacity):
                        pass
                firsts, entries = positions_in(stratum, plan.ENTRIES)
                sources = scratch.weights + (head * scratch.blocks + offset) * _BLOCK + entries
                halves = tl.load(sources, firsts < stop, 0, cache_modifier=".cg")
                weights = (halves.to(tl.int32) << 16).to(tl.float32, bitcast=True)
                begin, stride = 0, plan.BLOCK_N
                count = draw_stratum(stratum, weights, plan.most_factor, scratch, plan.PTX)
                tl.atomic_add(scratch.reads, (count - stratum.draws).to(tl.int64), count < stratum.draws, sem="relaxed")
                tl.debug_barrier()

            release_next(OVERLAP)
            top, total, weighted = empty_softmax(plan.BLOCK_G, cache.BLOCK_E)
            for start in tl.range(begin, count, stride, num_stages=_STAGES):
                # Places past the end repeat the last, which costs less than masking the loads.
                places = tl.minimum(start + tl.arange(0, plan.BLOCK_N), count - 1)
                logical = tl.load(
                    scratch.drawn + stratum.first + places,
                    is_stratum,
                    tl.where(places < plan.sink, places, places + length - count),
                )
                log_weights = tl.load(scratch.log_weights + stratum.first + places, is_stratum, 0.0)
                every = tl.full([plan.BLOCK_N], True, tl.int1)
                where = positions_of(batch, row, first, logical, every)
                k, v = read_codes(cache, origin, where, every, q.dtype, ONCE=True)
                live = start + tl.arange(0, plan.BLOCK_N) < count
                logits = tile_logits(query, q, k, key_unit, origin, where, live) + log_weights[None, :]
                top, total, weighted = absorb(top, total, weighted, logits, v)

            share = Share(index, is_fast, program, program, item.first, item.first + used, used)
            lines = (item.first + program) * query.G + members
            store_partial(partials, share, lines, members < query.G, (top, total, weighted * value_unit), cache.E)


def attend_sampled(attention: Attention, step: SampledStep) -> Tensor:
    budget, device, head_count = step.budget, step.shape.device, step.head_count
    exact, fewest_strata = exact_items(budget), triton.cdiv(budget.selected, MOST_DRAWS)
    capacity = step.shape.capacity
    grid = exact + max(strata_for(stop, budget.selected) for stop in (capacity, min(capacity, SHORT_ROW))), head_count
    if step.queue is None:
        partials, items = allocate_partials(attention, grid[0] * grid[1]), absent(WorkItems)
    else:
        partials = Partials(step.queue.outputs, step.queue.log_sums, step.reads.new_empty(head_count, 2))
        grid, items = (min(PROGRAMS, grid[0] * grid[1]), 1), step.queue.attend
    is_narrow = triton.cdiv(capacity, GRANULE * max(fewest_strata, 1)) * GRANULE <= STRATUM // 2
    tile = min(tile_positions(attention), _TILE)
    is_usual = tile_positions(attention) == TILE_POSITIONS
    registers = _QUEUED_REGISTERS if step.queue is not None and is_usual else _REGISTERS
    if is_usual and attention.view.pages is None and attention.view.scales is None:
        registers = _PLAIN_REGISTERS
    constants = tile_side(attention.group), tile, has_ptx(device), STRATUM // (1 + is_narrow)
    limits = budget.sink, budget.recent, budget.selected, most_factor(budget.tolerance), exact
    plan = _Plan._make((step.selects, step.offsets, *limits, *map(tl.constexpr, constants)))
    _attend_sampled[grid](
        query_of(attention), cache_of(attention.view), step.batch, step.scratch, plan, partials, items,
        num_warps=4, **register_limit(device, registers), **overlap_arguments(device),
    )  # fmt: skip
    return merge(attention, partials)
