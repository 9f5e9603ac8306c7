"""Writes K and V as codes, with one program for each head and block. A step does so within another launch."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels import low_bit
from sfi_compile.kernels.common.addressing import Cache, open_head, read, write
from sfi_compile.kernels.common.ptx import log2
from sfi_compile.kernels.common.step import BLOCK, Batch
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.low_bit.addressing import (
    NEWEST,
    SINK,
    Coded,
    Head,
    coded_of,
    edge_places,
    edges_of,
    hadamard,
    key_factors,
    key_planes,
    locate_centre,
    locate_codes,
    open_codes,
    padded_cache,
    value_planes,
    value_signs,
)

_BLOCK, _VALUE_BITS = tl.constexpr(BLOCK), tl.constexpr(low_bit.VALUE_BITS)
_top_level = triton.constexpr_function(low_bit.top_level)
_LEAST, _LARGEST = tl.constexpr(2.0**-126), tl.constexpr(2.0**127 * 255 / 128)  # of bfloat16
_TILE_ELEMENTS = 2048


class Write(NamedTuple):
    """One head's part of a write."""

    head: Head
    edges: tl.tuple  # origins, as `open_head` gives them
    new: tl.tuple
    start: tl.tensor  # positions
    stop: tl.tensor
    shift: tl.tensor  # from a position to its place in `new`


@triton.jit
def _quantised(lines: tl.tensor, factors: tl.tensor, BITS: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    """The codes of the lines times those factors, their scale, and the scale of their top bits alone."""
    SIZE: tl.constexpr = lines.shape[1]
    unit = tl.maximum(tl.max(tl.abs(lines), 1), _LEAST)  # so that no sum overflows
    rotated = hadamard(lines / unit[:, None] * factors)
    peak = tl.maximum(tl.max(tl.abs(rotated), 1), _LEAST)
    rotated /= peak[:, None]
    # Cardano's formula, for the u whose level is the element's.
    half = tl.abs(rotated) * (_top_level(BITS) * 6.75**0.5)
    root = tl.exp2(log2(half + tl.sqrt(half * half + 1), PTX) / 3)
    steps = tl.floor((root - 1 / root) * (2 ** (BITS - 1) / 3**0.5) + 0.5)
    steps = tl.where(rotated < 0, -steps, tl.where(rotated > 0, steps, 0.0))
    u, codes = steps * 2.0 ** (1 - BITS), steps.to(tl.int32) + 2 ** (BITS - 1)
    squares = tl.sum(rotated * rotated, 1) * peak
    scale = squares / tl.maximum(tl.sum(u * (1 + u * u) * rotated, 1), 1.0) / SIZE
    top_scale = squares / tl.maximum(tl.sum(((codes >> BITS - 2) - 1.5) * rotated, 1), 1.0) / SIZE**0.5
    return codes, scale * unit, top_scale * unit


@triton.jit
def _upper_half(scales: tl.tensor) -> tl.tensor:
    """The bits of the nearest finite bfloat16. A NaN stays one."""
    return tl.where(scales >= 0, (tl.minimum(scales, _LARGEST).to(tl.int32, bitcast=True) + 2**15) >> 16, 0x7FC0)


@triton.jit
def _store_planes(planes: tl.tuple, codes: tl.tensor, live: tl.tensor, BITS: tl.constexpr) -> None:
    COUNT: tl.constexpr = codes.shape[0]
    WIDTH: tl.constexpr = codes.shape[1] // 4
    halves = tl.reshape(codes >> BITS - 6 & 15, COUNT, 2, 2, WIDTH) << 4 * tl.arange(0, 2)[None, None, :, None]
    middle = tl.reshape(tl.sum(halves, 2), COUNT, 2 * WIDTH)
    tl.store(planes[0][:, None] + tl.arange(0, 2 * WIDTH)[None, :], middle.to(tl.int8), live[:, None])
    quarters, shifts = tl.reshape(codes, COUNT, 4, WIDTH), 2 * tl.arange(0, 4)[None, :, None]
    columns = tl.arange(0, WIDTH)[None, :]
    tl.store(planes[1][:, None] + columns, (tl.sum(quarters >> BITS - 2 << shifts, 1) - 128).to(tl.int8), live[:, None])
    if BITS == 8:
        tl.store(planes[2][:, None] + columns, tl.sum((quarters & 3) << shifts, 1).to(tl.int8), live[:, None])


@triton.jit
def _new_centre(
    coded: Coded, edges: Cache, new: Cache, own: Write, end: tl.tensor, has_edges: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """The mean of the newest keys before `end`. Those that it takes from the edges are not written over."""
    begin, total = tl.maximum(end - _BLOCK, own.start), tl.zeros([coded.SIZE_D], tl.float32)
    for first in tl.range(begin, end, TILE, num_stages=1):
        positions = first + tl.arange(0, TILE)
        total += tl.sum(read(new, own.new, positions + own.shift, positions < end)[0].to(tl.float32) / _BLOCK, 0)
    earlier = end - NEWEST + tl.arange(0, NEWEST)
    is_kept = has_edges & (earlier >= 0) & (earlier < begin)
    total += tl.sum(read(edges, own.edges, edge_places(coded, earlier), is_kept)[0].to(tl.float32) / _BLOCK, 0)
    mean = total * (_BLOCK / (end - begin + tl.sum(is_kept.to(tl.int32))))
    return tl.where(tl.abs(mean) <= coded.LARGEST, mean, 0.0)


@triton.jit
def encode_block(
    coded: Coded, edges: Cache, new: Cache, own: Write, block: tl.tensor, has_edges: tl.tensor, TILE: tl.constexpr
) -> None:
    """Writes the new positions of one block, and its centre if they begin it."""
    head, first, end = own.head, block * _BLOCK, tl.minimum(block * _BLOCK + _BLOCK, own.stop)
    page, place = locate_codes(coded, head, first)
    centres = locate_centre(coded, head, (page, place)) + tl.arange(0, coded.SIZE_D)
    if first >= own.start:
        centre = _new_centre(coded, edges, new, own, end, has_edges, TILE).to(centres.dtype.element_ty)
        tl.store(centres, centre)
    else:
        centre = tl.load(centres)
    factors, signs = 1 / key_factors(coded, head), value_signs(coded)
    for begin in tl.range(tl.maximum(first, own.start), end, TILE, num_stages=1):
        positions = begin + tl.arange(0, TILE)
        live, where = positions < end, (page, place + positions - first)
        k, v = read(new, own.new, positions + own.shift, live)
        is_edge = live & ((positions < SINK) | (positions >= own.stop - coded.RING))
        write(edges, own.edges, edge_places(coded, positions), is_edge, k, v)
        halved = k.to(tl.float32) / 2 - centre.to(tl.float32)[None, :] / 2  # so that it cannot overflow
        codes, key_scale, top_scale = _quantised(halved, factors, coded.KEY_BITS, coded.PTX)
        _store_planes(key_planes(coded, head, where), codes, live, coded.KEY_BITS)
        codes, value_scale, _ = _quantised(v.to(tl.float32), signs, _VALUE_BITS, coded.PTX)
        _store_planes(value_planes(coded, head, where), codes, live, _VALUE_BITS)
        both = _upper_half(2 * key_scale) | _upper_half(value_scale) << 16
        tl.store(head.scales + page * coded.scale_block + where[1], both, live)
        targets = head.top_scales + page * coded.top_scale_block + where[1]
        tl.store(targets, _upper_half(2 * top_scale).to(tl.int16), live)


@triton.jit
def open_write(coded: Coded, edges: Cache, new: Cache, batch: Batch, index: tl.tensor, offsets: tl.tensor) -> Write:
    """The write of the head that has that `index` among all rows' heads."""
    row, head = index // edges.H, index % edges.H
    stop = tl.load(batch.lengths + row)
    start = stop - (1 if batch.queries is None else tl.load(batch.queries + row))
    shift = -start if offsets is None else tl.load(offsets + row) - start
    origins = open_head(edges, tl.load(batch.slots + row), head), open_head(new, row, head)
    return Write(open_codes(coded, row, head), origins[0], origins[1], start, stop, shift)


@triton.jit
def _encode(coded: Coded, edges: Cache, new: Cache, batch: Batch, offsets: tl.tensor, TILE: tl.constexpr) -> None:
    own = open_write(coded, edges, new, batch, tl.program_id(0), offsets)
    block = own.start // _BLOCK + tl.program_id(1)
    has_edges = own.stop > 0 if batch.is_new is None else tl.load(batch.is_new + own.head.row) == 0
    if (own.stop > 0) & (tl.maximum(block * _BLOCK, own.start) < own.stop):
        encode_block(coded, edges, new, own, block, has_edges, TILE)


def encode(view: KVView, new: KVView, batch: Batch, width: int, offsets: Tensor | None = None) -> None:
    coded = coded_of(view)
    _encode[(len(batch.lengths) * view.keys.shape[1], triton.cdiv(width - 1, BLOCK) + 1)](
        coded, edges_of(view), padded_cache(new), batch, offsets,
        TILE=_TILE_ELEMENTS // coded.widest, num_warps=4,
    )  # fmt: skip
