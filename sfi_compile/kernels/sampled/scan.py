"""Estimates every candidate's logits, and leaves them as weights for the draw. A program streams a chunk.

A product has at least 16 columns, which is more than most groups need. So a line of its input holds several
positions, and the queries are laid out block by block, to give each position its own columns.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels import absent
from sfi_compile.kernels.attention import LOWEST_LOGIT, Attention
from sfi_compile.kernels.attention.softmax import Query, query_of, with_terms
from sfi_compile.kernels.attention.split_kv import resident_programs
from sfi_compile.kernels.common.addressing import Cache, cache_of, first_position, positions_of
from sfi_compile.kernels.common.overlap import await_inputs, overlap_arguments, register_limit, release_next
from sfi_compile.kernels.common.ptx import LN_2, LOG2_E, has_ptx, log2, masked_bytes
from sfi_compile.kernels.common.step import BLOCK, Batch, WorkItems, round_up
from sfi_compile.kernels.common.work_queue import item_at, my_turns
from sfi_compile.kernels.sampled import SampledStep, Scratch
from sfi_compile.kernels.sampled.addressing import Stored, locate_in_tile, look_up_blocks, open_stored, sketch_of
from sfi_compile.kernels.sampled.constants import BITS, LOG2_WEIGHTS, MOST_SCANNED, PROBE_PARTS, PROGRAMS, TEMPERING

_BLOCK = tl.constexpr(BLOCK)
_BITS, _PARTS = map(tl.constexpr, (BITS, PROBE_PARTS))
_TEMPERING = tl.constexpr(TEMPERING)
_LEAST, _MOST = map(tl.constexpr, LOG2_WEIGHTS)
_LOWEST_LOGIT = tl.constexpr(LOWEST_LOGIT)
_LEAST_COLUMNS, _LEAST_DEPTH = 16, 32  # of a product
# As timed on an H100.
_STAGE_BYTES = 32 * 1024
_TILES, _MOST_MEMBERS = {4: 256, 8: 128, 16: 256, 32: 128}, 32  # positions, by the queries of a pass
_LOOK_UP_STAGES = 2
_PROGRAMS_PER_SM = 8
_REGISTERS = 128  # for the usual heads, so that four programs fit
_CODED_PROGRAMS_PER_SM = 3  # with a work queue, which leaves room for attention to the heads that are done
_LEAST_CHUNK, _MOST_CHUNK = 512, tl.constexpr(MOST_SCANNED)


class _Plan(NamedTuple):
    selects: Tensor
    offsets: Tensor
    sink: int
    recent: int
    chunk: int
    MEMBERS: tl.constexpr  # queries a pass
    COLUMNS: tl.constexpr
    TILE: tl.constexpr  # positions
    STAGES: tl.constexpr
    PTX: tl.constexpr


class _Chunk(NamedTuple):
    index: tl.tensor  # of its head, among all rows' heads
    begin: tl.tensor
    end: tl.tensor
    stop: tl.tensor  # of its row's candidates
    first: tl.tensor  # of that row's positions
    offset: tl.tensor
    code_start: tl.tensor
    scale_start: tl.tensor
    paged: tl.tuple


@triton.jit
def _query_planes(codes: Stored, plan: _Plan, queries: tl.tensor, count: tl.tensor) -> tl.tuple:
    """For each field of a byte, the `count` queries that `queries` points to, as a product takes them."""
    POSITIONS: tl.constexpr = plan.COLUMNS // plan.MEMBERS  # of a line
    cells, columns = tl.arange(0, POSITIONS * codes.WIDTH)[None, :], tl.arange(0, plan.COLUMNS)[:, None]
    # In this order, a thread's columns are those of one position.
    members = columns % 2 + columns // (2 * POSITIONS) * 2
    sources = queries + members * (codes.WIDTH * 8 // _BITS) + cells % codes.WIDTH
    is_own = (cells // codes.WIDTH == columns // 2 % POSITIONS) & (members < count)
    planes: tl.tuple = ()
    for plane in tl.static_range(8 // _BITS):
        planes += (tl.trans(tl.load(sources + plane * codes.WIDTH, is_own, 0)),)
    return planes


@triton.jit
def _products(lines: tl.tensor, planes: tl.tuple, plan: _Plan) -> tl.tensor:
    """The products [TILE, MEMBERS], times 2^(8 - BITS)."""
    product = tl.zeros([lines.shape[0], plan.COLUMNS], tl.int32)
    for plane in tl.static_range(8 // _BITS):
        levels = masked_bytes(lines, (2**_BITS - 1) << (plane * _BITS), plan.PTX)
        product = tl.dot(levels, planes[plane], product * 2**_BITS, out_dtype=tl.int32)
    product = tl.reshape(product, lines.shape[0], plan.MEMBERS // 2, plan.COLUMNS // plan.MEMBERS, 2)
    return tl.reshape(tl.permute(product, 0, 2, 1, 3), plan.TILE, plan.MEMBERS).to(tl.float32)


@triton.jit
def _log_sums(sources: tl.tensor, stride: tl.constexpr, exists: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """The log-sums. It goes part by part, since Triton 3.6 sums wrongly along the first axis of a product's layout."""
    sizes: tl.tuple = ()
    top, total = tl.full(sources.shape, _LOWEST_LOGIT, tl.float32), tl.zeros(sources.shape, tl.float32)
    for part in tl.static_range(_PARTS):
        sizes += (tl.load(sources + part * stride, exists, 0.0),)
        top = tl.maximum(top, sizes[part])
    for part in tl.static_range(_PARTS):
        total += tl.exp(sizes[part] - top)
    return tl.where(exists, top + log2(tl.maximum(total, 1.0), PTX) * LN_2, float("inf"))


@triton.jit
def _scan_chunk(
    query: Query,
    cache: Cache,
    codes: Stored,
    scales: Stored,
    batch: Batch,
    scratch: Scratch,
    plan: _Plan,
    chunk: _Chunk,
) -> None:
    POSITIONS: tl.constexpr = plan.COLUMNS // plan.MEMBERS
    BLOCKS: tl.constexpr = plan.TILE // _BLOCK
    IS_LINEAR: tl.constexpr = query.cap is None and query.bias is None
    index, begin, end, stop, first, offset, code_start, scale_start, paged = chunk
    row, head = index // cache.H, index % cache.H
    cells = tl.arange(0, POSITIONS * codes.WIDTH)[None, :]
    for member in tl.range(0, query.LINES, plan.MEMBERS, num_stages=1):
        members = member + tl.arange(0, plan.MEMBERS)
        exists, terms = members < query.LINES, scratch.terms + index * (2 + _PARTS) * query.LINES + members
        unit, shift = tl.load(terms, exists, 0.0) * 0.5 ** (8 - _BITS), tl.load(terms + query.LINES, exists, 0.0)
        queries = scratch.query + (index * query.LINES + member) * (codes.WIDTH * 8 // _BITS)
        planes = _query_planes(codes, plan, queries, query.LINES - member)
        log_sums = _log_sums(terms + 2 * query.LINES, query.LINES, exists, plan.PTX)

        for start in tl.range(begin, end, plan.TILE, num_stages=plan.STAGES):
            start = tl.multiple_of(start, plan.TILE)
            places, heading = tl.arange(0, plan.TILE), tl.arange(0, plan.TILE // POSITIONS)[:, None] * POSITIONS
            logical, leading = start + places, start + heading
            # A whole block is sketched or not, and such masks let loads be wide.
            is_sketched, blocks = logical // _BLOCK * _BLOCK < stop, start // _BLOCK + tl.arange(0, BLOCKS)[:, None]
            sources = locate_in_tile(codes, code_start, cache, row, paged, start, heading, leading < stop, plan.TILE)
            lines = tl.load(
                sources + cells // codes.WIDTH * codes.POSITION + cells % codes.WIDTH,
                leading < stop,
                eviction_policy="evict_first",
            )
            sources = locate_in_tile(scales, scale_start, cache, row, paged, start, places, is_sketched, plan.TILE)
            scale = (tl.load(sources, is_sketched).to(tl.int32) << 16).to(tl.float32, bitcast=True)
            centres = scratch.offsets + (head * scratch.blocks + offset + blocks) * query.LINES + members[None, :]
            centre = tl.load(centres, (blocks * _BLOCK < stop) & exists[None, :], 0.0)
            if IS_LINEAR:  # so a block subtracts the log-sums once for all its positions
                centre -= log_sums[None, :]

            logits = (_products(lines, planes, plan) * unit[None, :] + shift[None, :]) * scale[:, None]
            logits = tl.reshape(
                tl.reshape(logits, BLOCKS, _BLOCK, plan.MEMBERS) + centre[:, None, :], plan.TILE, plan.MEMBERS
            )
            live = (logical >= plan.sink) & (logical < stop)
            if not IS_LINEAR:
                where = positions_of(batch, row, first, logical, live)
                logits = with_terms(query, logits, row, head, members[None, :], where[:, None], live[:, None])
                logits -= log_sums[None, :]
            log2_weights = tl.max(logits, 1) * (_TEMPERING * LOG2_E)
            weights = tl.exp2(tl.where(log2_weights > _LEAST, tl.minimum(log2_weights, _MOST), _LEAST))  # NaN too
            halves = tl.where(live, weights.to(tl.int32, bitcast=True) >> 16, 0).to(tl.int16)
            targets = scratch.weights + (head * scratch.blocks + offset) * _BLOCK + logical
            if query.LINES > plan.MEMBERS:
                halves = tl.maximum(halves, tl.load(targets, is_sketched & (member > 0), 0))
            tl.store(targets, halves, is_sketched)
        if query.LINES > plan.MEMBERS:
            tl.debug_barrier()


@triton.jit
def _scan(
    query: Query,
    cache: Cache,
    codes: Stored,
    scales: Stored,
    batch: Batch,
    scratch: Scratch,
    plan: _Plan,
    items: WorkItems,
    OVERLAP: tl.constexpr,
) -> None:
    """The scan. The kernel before it has waited for the step's flags, so they can be loaded early.

    The draw's programs wait for their head's count in `scratch.scanned`. They are launched only once every program of
    this kernel has started, so they cannot keep one from running.
    """
    turns = my_turns(items, cache.H)
    for turn in tl.range(turns[0], turns[1], turns[2], num_stages=1, disable_licm=True):
        item = item_at(items, turn, cache.H)
        row, head, first = item.index // cache.H, item.index % cache.H, first_position(batch, item.index // cache.H)
        stop, offset = tl.load(batch.lengths + row) - plan.recent, tl.load(plan.offsets + row).to(tl.int64)
        size = plan.chunk if items.table is None else tl.cdiv(stop, item.count * plan.TILE) * plan.TILE
        begin, end = item.number * size, tl.minimum(item.number * size + size, stop)
        code_start, scale_start = open_stored(codes, cache, row, head), open_stored(scales, cache, row, head)
        paged = look_up_blocks(cache, row, begin, end, _MOST_CHUNK)
        is_busy = (begin < stop) & (tl.load(plan.selects + row) != 0)
        await_inputs(OVERLAP)
        release_next(OVERLAP)
        if is_busy:
            chunk = _Chunk(item.index, begin, end, stop, first, offset, code_start, scale_start, paged)
            _scan_chunk(query, cache, codes, scales, batch, scratch, plan, chunk)
            if OVERLAP:
                tl.debug_barrier()
                tl.atomic_add(scratch.scanned + item.index, end - begin, sem="release")
    if items.table is not None:  # it may have had no turn
        await_inputs(OVERLAP)


def scan(attention: Attention, step: SampledStep) -> None:
    (codes, scales, *_), budget, device = sketch_of(attention.view), step.budget, step.shape.device
    most = _MOST_MEMBERS if attention.query.shape[2] > 1 else 8
    members = min(max(triton.next_power_of_2(attention.lines), 4), most)
    columns = max(_LEAST_COLUMNS, members * max(_LEAST_DEPTH // codes.WIDTH.value, 1))
    tile, head_count, is_usual = _TILES[members], step.head_count, members == 4 and codes.WIDTH.value <= 32
    share = triton.cdiv(head_count * step.shape.capacity, resident_programs(device, _PROGRAMS_PER_SM))
    chunk = min(max(round_up(share, tile), _LEAST_CHUNK), _MOST_CHUNK.value)
    stages = min(max(_STAGE_BYTES // (tile * codes.WIDTH.value), 1), 3)
    if attention.view.pages is not None and attention.view.page % BLOCK:
        stages += _LOOK_UP_STAGES
    constants = map(tl.constexpr, (members, columns, tile, stages, has_ptx(device)))
    plan = _Plan._make((step.selects, step.offsets, budget.sink, budget.recent, chunk, *constants))
    grid, items = (triton.cdiv(step.shape.capacity, chunk), head_count), absent(WorkItems)
    if step.queue is not None:
        leaves_room = is_usual and attention.view.codes is not None
        programs = resident_programs(device, _CODED_PROGRAMS_PER_SM) if leaves_room else PROGRAMS
        grid, items = (min(programs, triton.cdiv(step.shape.capacity, _LEAST_CHUNK) * head_count), 1), step.queue.scan
    limit = register_limit(device, _REGISTERS) if is_usual else {}
    _scan[grid](
        query_of(attention, attention.lines), cache_of(attention.view), codes, scales, step.batch, step.scratch,
        plan, items=items, num_warps=4, **limit, **overlap_arguments(device),
    )  # fmt: skip
