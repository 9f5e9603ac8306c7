"""A head's first programs probe, and the next rotates its queries. The others sketch and weigh runs of blocks.

None of them reads the step's own K and V, so one can store those meanwhile, unless the batch is ragged.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels import absent, sketch
from sfi_compile.kernels.attention import LOWEST_LOGIT, Attention
from sfi_compile.kernels.attention.parts import resident_programs
from sfi_compile.kernels.attention.softmax import Query, load_query, query_of, tile_logits
from sfi_compile.kernels.overlap import await_inputs, overlap_arguments, register_limit, release_next
from sfi_compile.kernels.pieces import AIM_PROGRAMS, Pieces
from sfi_compile.kernels.pieces.turns import my_turns, piece_at
from sfi_compile.kernels.sketch import Aim
from sfi_compile.kernels.step import BLOCK, Batch, Step
from sfi_compile.kernels.view.kernel import (
    Cache,
    cache_of,
    first_position,
    open_head,
    positions_of,
    read,
    tile_side,
    write,
)
from sfi_compile.kernels.view.sketch import Stored, locate, open_stored, sketch_of

_BLOCK = tl.constexpr(BLOCK)
_QUERY_LEVELS = tl.constexpr(sketch.QUERY_LEVELS)
_PARTS, _PROBES, _SINK_PROBES = map(tl.constexpr, (sketch.PROBE_PARTS, sketch.PROBES_A_PART, sketch.MOST_SINK_PROBES))
_CHECK_STRIDE, _HASH_MIXER = map(tl.constexpr, (sketch.CHECK_STRIDE, sketch.HASH_MIXER))
_SPREAD_FLOOR = tl.constexpr(sketch.SPREAD_FLOOR)
_LOWEST_LOGIT = tl.constexpr(LOWEST_LOGIT)
_TILE_ELEMENTS = 8192
_PROGRAMS_PER_SM = 3
_REGISTERS = 168  # the most with which so many fit; the loop over pieces or the check of hashes would take more


class _Plan(NamedTuple):
    slow: Tensor
    offsets: Tensor
    sketched: Tensor
    sink_logits: Tensor | None
    sink_row: int
    sink_head: int
    sink: int
    recent: int
    BITS: tl.constexpr
    LEVEL_WIDTH: tl.constexpr
    SIZE: tl.constexpr  # of a padded key
    ROOT: tl.constexpr  # of that
    TILE: tl.constexpr  # keys, or columns of the rotation
    RUN: tl.constexpr  # blocks
    BLOCK_G: tl.constexpr


@triton.jit
def _in_spreads(lines: tl.tensor, plan: _Plan) -> tl.tuple:
    spread = tl.maximum(tl.sqrt(tl.sum(lines * lines, 1) / plan.SIZE), _SPREAD_FLOOR)
    return (lines / spread[:, None]).to(tl.float16), spread


@triton.jit
def _hashed(keys: tl.tensor) -> tl.tensor:
    bits, odd = keys.to(tl.float32).to(tl.uint32, bitcast=True), 2 * tl.arange(0, keys.shape[1]).to(tl.uint32) + 1
    return (tl.sum((bits ^ (bits >> 15)) * (odd * _HASH_MIXER)[None, :], 1) >> 16).to(tl.int16)


@triton.jit
def _rotated(lines: tl.tensor, aim: Aim, plan: _Plan, columns: tl.tensor) -> tl.tensor:
    """Those columns, times `ROOT`. The rows past the lines' own size would meet only padding."""
    return tl.dot(lines, tl.load(aim.rotation + tl.arange(0, lines.shape[1])[:, None] * plan.SIZE + columns[None, :]))


@triton.jit
def _keys(cache: Cache, batch: Batch, origin: tl.tuple, ranks: tl.tensor) -> tl.tuple:
    """And their positions. Those of negative ranks are 0."""
    where = positions_of(batch, origin[2], first_position(batch, origin[2]), ranks, ranks >= 0)
    return read(cache, origin, where, ranks >= 0)[0], where


@triton.jit
def _locate_centres(centres: Stored, cache: Cache, origin: tl.tuple, blocks: tl.tensor, live: tl.tensor) -> tl.tensor:
    dims, start = tl.arange(0, cache.BLOCK_D)[None, :], open_stored(centres, cache, origin[2], origin[3])
    if cache.PAGE % _BLOCK == 0 and centres.POSITION == centres.WIDTH:  # in one piece, which makes the loads wide
        targets = locate(centres, start, cache, origin[2], blocks * _BLOCK, live) + dims
    else:
        targets = locate(centres, start, cache, origin[2], blocks * _BLOCK + dims // centres.WIDTH, live)
        targets += dims % centres.WIDTH
    return targets


@triton.jit
def _has_changed(cache: Cache, hashes: Stored, batch: Batch, origin: tl.tuple, ranks: tl.tensor) -> tl.tensor:
    """Any of those keys, but for negative ranks, since it was sketched."""
    sources = locate(hashes, open_stored(hashes, cache, origin[2], origin[3]), cache, origin[2], ranks, ranks >= 0)
    return tl.max((tl.load(sources, ranks >= 0, 0) != _hashed(_keys(cache, batch, origin, ranks)[0])).to(tl.int32)) > 0


@triton.jit
def _sketch_blocks(
    cache: Cache,
    codes: Stored,
    scales: Stored,
    centres: Stored,
    hashes: Stored,
    batch: Batch,
    aim: Aim,
    plan: _Plan,
    origin: tl.tuple,
    blocks: tl.tuple,
) -> None:
    row, head, places = origin[2], origin[3], tl.arange(0, plan.TILE)
    code_start, scale_start = open_stored(codes, cache, row, head), open_stored(scales, cache, row, head)
    CENTRE: tl.constexpr = open_stored(centres, cache, row, head).dtype.element_ty
    COLUMNS: tl.constexpr = min(codes.WIDTH, 32)
    MIDDLE: tl.constexpr = 2 ** (plan.BITS - 1)
    for block in range(blocks[0], blocks[1]):
        total, before = tl.zeros([cache.BLOCK_D], tl.float32), tl.maximum(block - 1, 0) * _BLOCK
        for start in range(before, before + _BLOCK, plan.TILE):
            total += tl.sum(_keys(cache, batch, origin, start + places)[0].to(tl.float32), 0)
        centre, alone = (total / _BLOCK).to(CENTRE)[None, :], tl.zeros([1, 1], tl.int32) + block
        tl.store(_locate_centres(centres, cache, origin, alone, alone >= 0), centre)
        for start in range(block * _BLOCK, block * _BLOCK + _BLOCK, plan.TILE):
            ranks = start + places
            keys = _keys(cache, batch, origin, ranks)[0]
            if hashes.data is not None:
                hash_start = open_stored(hashes, cache, row, head)
                tl.store(locate(hashes, hash_start, cache, row, ranks, ranks >= 0), _hashed(keys))
            centred, spread = _in_spreads(keys.to(tl.float32) - centre.to(tl.float32), plan)
            products = tl.zeros([plan.TILE, COLUMNS], tl.float32)
            for first in range(0, codes.WIDTH, COLUMNS):
                columns, packed = first + tl.arange(0, COLUMNS), tl.zeros([plan.TILE, COLUMNS], tl.int32)
                for plane in range(8 // plan.BITS):
                    rotated = _rotated(centred, aim, plan, columns + plane * codes.WIDTH) / plan.ROOT
                    levels = tl.minimum(tl.maximum(tl.floor(rotated / plan.LEVEL_WIDTH), -MIDDLE), MIDDLE - 1)
                    products += (levels + 0.5) * rotated
                    packed |= (levels.to(tl.int32) + MIDDLE) << (plane * plan.BITS)
                targets = locate(codes, code_start, cache, row, ranks, ranks >= 0)[:, None] + columns[None, :]
                tl.store(targets, (packed - 128).to(tl.int8))
            scale = spread * plan.SIZE / tl.maximum(tl.sum(products, 1), 1.0)
            halves = ((scale.to(tl.int32, bitcast=True) + 2**15) >> 16).to(tl.int16)
            tl.store(locate(scales, scale_start, cache, row, ranks, ranks >= 0), halves)
    tl.debug_barrier()


@triton.jit
def _rotate_queries(query: Query, aim: Aim, plan: _Plan, index: tl.tensor, q: tl.tensor) -> None:
    members = tl.arange(0, plan.BLOCK_G)
    lines, spread = _in_spreads(q.to(tl.float32), plan)
    exists, sums = members < query.G, tl.zeros([plan.BLOCK_G, plan.TILE], tl.float32)
    for first in tl.range(0, plan.SIZE, plan.TILE, loop_unroll_factor=2):
        columns = first + tl.arange(0, plan.TILE)
        levels = tl.floor(_rotated(lines, aim, plan, columns) * (_QUERY_LEVELS / plan.ROOT) + 0.5)
        levels = tl.minimum(tl.maximum(levels, -127.0), 127.0)
        targets = aim.query + (index * query.G + members[:, None]) * plan.SIZE + columns[None, :]
        tl.store(targets, levels.to(tl.int8), exists[:, None])
        is_unsigned = columns < plan.SIZE - plan.SIZE * plan.BITS // 8
        sums += levels * tl.where(is_unsigned, 0.5 - 2 ** (plan.BITS - 1), 0.5)[None, :]
    unit, terms = spread * query.scale / _QUERY_LEVELS, aim.terms + index * (2 + _PARTS) * query.G + members
    tl.store(terms, unit, exists)
    tl.store(aim.scanned + index, 0)
    tl.store(terms + query.G, unit * tl.sum(sums, 1), exists)


@triton.jit
def _probe(
    query: Query,
    cache: Cache,
    batch: Batch,
    aim: Aim,
    plan: _Plan,
    origin: tl.tuple,
    q: tl.tensor,
    length: tl.tensor,
    part: tl.tensor,
) -> None:
    SPREAD: tl.constexpr = (_PARTS - 1) * _PROBES
    row, head, members = origin[2], origin[3], tl.arange(0, plan.BLOCK_G)
    count, total = length - plan.recent - plan.sink, tl.full([plan.BLOCK_G], 1.0, tl.float32)
    top = tl.full([plan.BLOCK_G], _LOWEST_LOGIT, tl.float32)
    if plan.sink_logits is not None:
        sources = plan.sink_logits + row * plan.sink_row + (head * query.G + members) * plan.sink_head
        top = tl.maximum(top, tl.load(sources, (members < query.G) & (part == 0), float("-inf")).to(tl.float32))
    for start in range(0, _PROBES, plan.TILE):
        places = start + tl.arange(0, plan.TILE)
        anchors = tl.where(places < tl.minimum(plan.sink, _SINK_PROBES), places, places + length - 1 - _PROBES)
        numbers = places + (part - 1) * _PROBES
        spread = plan.sink + numbers * (count // SPREAD) + numbers * (count % SPREAD) // SPREAD
        keys, where = _keys(cache, batch, origin, tl.where(part == 0, anchors, spread))
        logits = tile_logits(query, q, keys, 1.0, origin, where, places >= 0)
        new_top = tl.maximum(top, tl.max(logits, 1))
        top, total = new_top, total * tl.exp(top - new_top) + tl.sum(tl.exp(logits - new_top[:, None]), 1)
    targets = aim.terms + ((row * cache.H + head) * (2 + _PARTS) + 2 + part) * query.G + members
    total = 1 + tl.maximum(total - 1, 0.0) * tl.where(part == 0, 1.0, count / SPREAD)
    tl.store(targets, top + tl.log(total), members < query.G)


@triton.jit
def _store_new(cache: Cache, new: Cache, batch: Batch, origin: tl.tuple, length: tl.tensor) -> None:
    row, token = origin[2], tl.arange(0, 1)
    is_fed = token < length
    k, v = read(new, open_head(new, row, origin[3]), token, is_fed)
    where = positions_of(batch, row, first_position(batch, row), length - 1 + token, is_fed)
    write(cache, origin, where, is_fed, k, v)


@triton.jit
def _aim(
    query: Query,
    cache: Cache,
    new: Cache,
    codes: Stored,
    scales: Stored,
    centres: Stored,
    batch: Batch,
    aim: Aim,
    plan: _Plan,
    hashes: Stored,
    pieces: Pieces,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    release_next(OVERLAP)
    turns = my_turns(pieces, cache.H)
    for turn in tl.range(turns[0], turns[1], turns[2], disable_licm=True):
        piece, members = piece_at(pieces, turn, cache.H), tl.arange(0, plan.BLOCK_G)
        run, index, row, head = piece.number - _PARTS - 1, piece.index, piece.index // cache.H, piece.index % cache.H
        length, offset = tl.load(batch.lengths + row), tl.load(plan.offsets + row)
        sketched = tl.load(plan.sketched + tl.load(batch.slots + row) * cache.H + head, length > 0, 0)
        origin, needed = open_head(cache, row, head), tl.cdiv(length - plan.recent, _BLOCK)
        q = load_query(query, cache, index, members, 0, members < query.G)
        if new.k is not None:  # noqa: SIM102
            if run == -1:
                _store_new(cache, new, batch, origin, length)
        if tl.load(plan.slow + index) != 0:
            span = plan.RUN if pieces.table is None else tl.cdiv(needed, piece.count - _PARTS - 1)
            first, stop = run * span, tl.minimum(run * span + span, needed)
            if run < -1:
                _probe(query, cache, batch, aim, plan, origin, q, length, piece.number)
            elif run == -1:
                _rotate_queries(query, aim, plan, index, q)
            elif first < stop:
                begin = tl.maximum(first, sketched)
                if hashes.data is not None:
                    numbers = first + tl.arange(0, plan.RUN)
                    checked = numbers * _BLOCK + length % _BLOCK * _CHECK_STRIDE % _BLOCK
                    checked = tl.where(numbers < tl.minimum(sketched, stop), checked, -1)
                    begin = tl.where(_has_changed(cache, hashes, batch, origin, checked), first, begin)
                if begin < stop:
                    _sketch_blocks(cache, codes, scales, centres, hashes, batch, aim, plan, origin, (begin, stop))
                blocks = first + tl.arange(0, plan.RUN)[:, None]
                stored = tl.load(_locate_centres(centres, cache, origin, blocks, blocks < stop), blocks < stop, 0.0)
                targets = aim.offsets + (head * aim.blocks + offset + blocks) * query.G + members[None, :]
                logits = tl.dot(stored.to(q.dtype), tl.trans(q), input_precision="ieee") * query.scale
                tl.store(targets, logits, (blocks < stop) & (members[None, :] < query.G))


def aim(attention: Attention, step: Step, scratch: Aim) -> None:
    policy, sinks, size, device = step.policy, attention.sink_logits, len(scratch.rotation), step.slow.device
    head_count, blocks = step.slow.numel(), triton.cdiv(scratch.capacity, BLOCK)
    tile = min(64, tile_side(_TILE_ELEMENTS // size))
    # Short runs share out the sketching of a few rows, and long ones keep the other steps to one wave of programs.
    run, longest, wave = sketch.LEAST_RUN, sketch.longest_run(size), resident_programs(device, _PROGRAMS_PER_SM)
    while run < longest and head_count * (blocks // run + sketch.PROBE_PARTS + 1) > wave:
        run *= 2
    grid, pieces = (triton.cdiv(blocks, run) + sketch.PROBE_PARTS + 1, head_count), absent(Pieces)
    if step.deal is not None:
        grid, pieces, run = (min(AIM_PROGRAMS, grid[0] * grid[1]), 1), step.deal.aim, longest
    terms = sinks, *((0, 0) if sinks is None else sinks.stride()), policy.sink
    constants = policy.bits, sketch.LEVEL_WIDTHS[policy.bits], size, size**0.5, tile, run, tile_side(attention.group)
    plan = _Plan._make(
        (step.slow, step.offsets, step.heads.sketched, *terms, policy.recent, *map(tl.constexpr, constants))
    )
    codes, scales, centres, hashes = sketch_of(attention.view)
    limit = {} if step.deal is None and hashes.data is None else register_limit(device, _REGISTERS)
    _aim[grid](
        query_of(attention), cache_of(attention.view), cache_of(attention.new), codes, scales, centres, step.batch,
        aim=scratch, plan=plan, hashes=hashes, pieces=pieces, num_warps=4, num_stages=1, **limit,
        **overlap_arguments(device),
    )  # fmt: skip
