"""Prepares the scan: the rotated queries, the logits of the centres, and the softmax's denominators.

A head's first programs probe, and the next rotates its queries. The others sketch and weigh runs of blocks. None of
them reads the step's own K and V, so one can store those meanwhile, unless the batch is ragged. A low-bit cache has its
sketch already, and the probes read its codes.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels import absent
from sfi_compile.kernels.attention import LOWEST_LOGIT, Attention
from sfi_compile.kernels.attention.softmax import Query, capped, lines_for, load_lines, query_of, tile_logits
from sfi_compile.kernels.attention.split_kv import resident_programs
from sfi_compile.kernels.common.addressing import Cache, cache_of, open_head
from sfi_compile.kernels.common.overlap import await_inputs, overlap_arguments, register_limit, release_next
from sfi_compile.kernels.common.step import BLOCK, Batch, WorkItems
from sfi_compile.kernels.common.store import store_head
from sfi_compile.kernels.common.work_queue import item_at, my_turns
from sfi_compile.kernels.low_bit.addressing import Coded, coded_of, locate_centre, locate_codes, open_codes, scales_at
from sfi_compile.kernels.low_bit.softmax import coded_logits, rotated_queries
from sfi_compile.kernels.sampled import SampledStep, Scratch, constants, longest_run, sketch
from sfi_compile.kernels.sampled.addressing import Stored, locate, open_stored, sketch_of
from sfi_compile.kernels.sampled.sketch import (
    Rotation,
    find_balance,
    hashed,
    in_spreads,
    keys_at,
    locate_balance,
    locate_centres,
    rotate,
    sketch_run,
)

_BLOCK = tl.constexpr(BLOCK)
_BITS, _QUERY_LEVELS = map(tl.constexpr, (constants.BITS, constants.QUERY_LEVELS))
_PARTS, _PROBES = map(tl.constexpr, (constants.PROBE_PARTS, constants.PROBES_A_PART))
_SINK_PROBES, _CHECK_STRIDE = map(tl.constexpr, (constants.MOST_SINK_PROBES, constants.CHECK_STRIDE))
_LOWEST_LOGIT = tl.constexpr(LOWEST_LOGIT)
_PROGRAMS_PER_SM = 3
_REGISTERS = 168  # the most with which so many fit; the loop over work items or the check of hashes would take more
_CODED_PROGRAMS, _CODED_REGISTERS = 2112, 128  # where nothing is sketched


class _Plan(NamedTuple):
    selects: Tensor
    offsets: Tensor
    sketched: Tensor
    sink_logits: Tensor | None
    sink_row: int
    sink_head: int
    sink: int
    recent: int
    RUN: tl.constexpr  # blocks
    BLOCK_G: tl.constexpr


@triton.jit
def _has_changed(cache: Cache, hashes: Stored, batch: Batch, origin: tl.tuple, logical: tl.tensor) -> tl.tensor:
    """Whether any of those keys, but for negative positions, has changed since it was sketched."""
    sources = locate(hashes, open_stored(hashes, cache, origin[2], origin[3]), cache, origin[2], logical, logical >= 0)
    return (
        tl.max((tl.load(sources, logical >= 0, 0) != hashed(keys_at(cache, batch, origin, logical)[0])).to(tl.int32))
        > 0
    )


@triton.jit
def _rotate_queries(
    query: Query, scratch: Scratch, plan: _Plan, rotation: Rotation, index: tl.tensor, q: tl.tensor
) -> None:
    members = tl.arange(0, plan.BLOCK_G)
    lines, spread = in_spreads(q, rotation)
    exists, sums = members < query.LINES, tl.zeros([plan.BLOCK_G, rotation.TILE], tl.float32)
    for first in tl.range(0, rotation.SIZE, rotation.TILE, loop_unroll_factor=2):
        columns = first + tl.arange(0, rotation.TILE)
        levels = tl.floor(rotate(lines, rotation, columns) * (_QUERY_LEVELS / rotation.ROOT) + 0.5)
        levels = tl.minimum(tl.maximum(levels, -127.0), 127.0)
        targets = scratch.query + (index * query.LINES + members[:, None]) * rotation.SIZE + columns[None, :]
        tl.store(targets, levels.to(tl.int8), exists[:, None])
        is_unsigned = columns < rotation.SIZE - rotation.SIZE * _BITS // 8
        sums += levels * tl.where(is_unsigned, 0.5 - 2 ** (_BITS - 1), 0.5)[None, :]
    unit, terms = spread * query.scale / _QUERY_LEVELS, scratch.terms + index * (2 + _PARTS) * query.LINES + members
    tl.store(terms, unit, exists)
    tl.store(scratch.scanned + index, 0)
    tl.store(terms + query.LINES, unit * tl.sum(sums, 1), exists)


@triton.jit
def _probe_codes(query: Query, coded: Coded, origin: tl.tuple, q: tl.tensor, positions: tl.tensor) -> tl.tensor:
    head = open_codes(coded, origin[2], origin[3])
    where = locate_codes(coded, head, positions)
    centres = tl.load(locate_centre(coded, head, where)[:, None] + tl.arange(0, coded.SIZE_D)[None, :]).to(q.dtype)
    scales = scales_at(coded, head, where, positions >= 0)[0]
    logits = coded_logits(coded, head, rotated_queries(query, coded, head, q), where, scales)
    return capped(query, logits + tl.dot(q, tl.trans(centres), input_precision="ieee") * query.scale)


@triton.jit
def _probe(
    query: Query,
    cache: Cache,
    coded: Coded,
    batch: Batch,
    scratch: Scratch,
    plan: _Plan,
    origin: tl.tuple,
    q: tl.tensor,
    length: tl.tensor,
    part: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    SPREAD: tl.constexpr = (_PARTS - 1) * _PROBES
    row, head, members = origin[2], origin[3], tl.arange(0, plan.BLOCK_G)
    count, total = length - plan.recent - plan.sink, tl.full([plan.BLOCK_G], 1.0, tl.float32)
    top = tl.full([plan.BLOCK_G], _LOWEST_LOGIT, tl.float32)
    if plan.sink_logits is not None:
        sources = plan.sink_logits + row * plan.sink_row + (head * query.G + members % query.G) * plan.sink_head
        top = tl.maximum(top, tl.load(sources, (members < query.LINES) & (part == 0), float("-inf")).to(tl.float32))
    for start in range(0, _PROBES, TILE):
        places = start + tl.arange(0, TILE)
        anchors = tl.where(places < tl.minimum(plan.sink, _SINK_PROBES), places, places + length - 1 - _PROBES)
        numbers = places + (part - 1) * _PROBES
        spread = plan.sink + numbers * (count // SPREAD) + numbers * (count % SPREAD) // SPREAD
        logical = tl.where(part == 0, anchors, spread)
        if coded.lines is None:
            keys, where = keys_at(cache, batch, origin, logical)
            logits = tile_logits(query, q, keys, 1.0, origin, where, places >= 0)
        else:
            logits = _probe_codes(query, coded, origin, q, logical)
        new_top = tl.maximum(top, tl.max(logits, 1))
        top, total = new_top, total * tl.exp(top - new_top) + tl.sum(tl.exp(logits - new_top[:, None]), 1)
    targets = scratch.terms + ((row * cache.H + head) * (2 + _PARTS) + 2 + part) * query.LINES + members
    total = 1 + tl.maximum(total - 1, 0.0) * tl.where(part == 0, 1.0, count / SPREAD)
    tl.store(targets, top + tl.log(total), members < query.LINES)


@triton.jit
def _make_scan_query(
    query: Query,
    cache: Cache,
    new: Cache,
    codes: Stored,
    scales: Stored,
    centres: Stored,
    batch: Batch,
    scratch: Scratch,
    plan: _Plan,
    rotation: Rotation,
    hashes: Stored,
    coded: Coded,
    items: WorkItems,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    release_next(OVERLAP)
    turns = my_turns(items, cache.H)
    for turn in tl.range(turns[0], turns[1], turns[2], disable_licm=True):
        item, members = item_at(items, turn, cache.H), tl.arange(0, plan.BLOCK_G)
        run, index, row, head = item.number - _PARTS - 1, item.index, item.index // cache.H, item.index % cache.H
        length, offset = tl.load(batch.lengths + row), tl.load(plan.offsets + row)
        sketched = tl.load(plan.sketched + row)
        origin, needed = open_head(cache, row, head), tl.cdiv(length - plan.recent, _BLOCK)
        q = load_lines(query, cache, index, members)
        if new.k is not None:  # noqa: SIM102
            if run == -1:
                store_head(cache, new, batch, origin, 1)
        if tl.load(plan.selects + row) != 0:
            span = plan.RUN if items.table is None else tl.cdiv(needed, item.count - _PARTS - 1)
            first, stop = run * span, tl.minimum(run * span + span, needed)
            sources, exists = locate_balance(cache, hashes, rotation, origin)
            balance = tl.load(sources, exists, 1.0)
            if hashes.data is not None:  # noqa: SIM102
                if (sketched == 0) & (run >= -1):  # each program finds the same, and one keeps it
                    balance = find_balance(cache, batch, rotation, origin, q.to(tl.float32), length)
                    tl.store(sources, balance, exists & (run == -1))
            if run < -1:
                _probe(query, cache, coded, batch, scratch, plan, origin, q, length, item.number, rotation.TILE)
            elif run == -1:
                _rotate_queries(query, scratch, plan, rotation, index, q.to(tl.float32) * balance[None, :])
            elif first < stop:
                begin = tl.maximum(first, sketched)
                if hashes.data is not None:
                    numbers = first + tl.arange(0, plan.RUN)
                    checked = numbers * _BLOCK + length % _BLOCK * _CHECK_STRIDE % _BLOCK
                    checked = tl.where(numbers < tl.minimum(sketched, stop), checked, -1)
                    begin = tl.where(_has_changed(cache, hashes, batch, origin, checked), first, begin)
                if coded.lines is None:  # noqa: SIM102
                    if begin < stop:
                        sketch_run(
                            cache, codes, scales, centres, hashes, batch, rotation, origin, (begin, stop), balance
                        )
                blocks = first + tl.arange(0, plan.RUN)[:, None]
                stored = tl.load(locate_centres(centres, cache, origin, blocks, blocks < stop), blocks < stop, 0.0)
                targets = scratch.offsets + (head * scratch.blocks + offset + blocks) * query.LINES + members[None, :]
                logits = tl.dot(stored.to(q.dtype), tl.trans(q), input_precision="ieee") * query.scale
                tl.store(targets, logits, (blocks < stop) & (members[None, :] < query.LINES))


def make_scan_query(attention: Attention, step: SampledStep) -> None:
    view, sinks, device, fixed = attention.view, attention.sink_logits, step.shape.device, constants.PROBE_PARTS + 1
    blocks, longest = triton.cdiv(step.shape.capacity, BLOCK), longest_run(step.shape.head_size)
    # Short runs share out the sketching of a few rows, and long ones keep the other steps to one wave of programs.
    run, wave = constants.LEAST_RUN, resident_programs(device, _PROGRAMS_PER_SM)
    while run < longest and step.head_count * (blocks // run + fixed) > wave:
        run *= 2
    grid, items = (triton.cdiv(blocks, run) + fixed, step.head_count), absent(WorkItems)
    if step.queue is not None:
        programs = constants.QUERY_PROGRAMS if view.codes is None else _CODED_PROGRAMS
        grid, items, run = (min(programs, grid[0] * grid[1]), 1), step.queue.scan_query, longest
    terms = sinks, *((0, 0) if sinks is None else sinks.stride()), step.budget.sink, step.budget.recent
    sizes = map(tl.constexpr, (run, lines_for(attention)))
    plan = _Plan._make((step.selects, step.offsets, step.sketched, *terms, *sizes))
    codes, scales, centres, hashes = sketch_of(view)
    limit = {} if step.queue is None and hashes.data is None else register_limit(device, _REGISTERS)
    limit = limit if view.codes is None else register_limit(device, _CODED_REGISTERS)
    query = query_of(attention, attention.lines)
    limit = {} if attention.query.shape[2] > 1 and attention.lines > 16 else limit
    # Many lines would suit 8 warps, but with those Triton 3.6 sketches heads of 64 wrongly.
    _make_scan_query[grid](
        query, cache_of(view), cache_of(attention.new), codes, scales, centres, step.batch, step.scratch,
        plan=plan, rotation=sketch.rotation_of(view), hashes=hashes, coded=coded_of(view), items=items,
        num_warps=4, num_stages=1, **limit, **overlap_arguments(device),
    )  # fmt: skip
