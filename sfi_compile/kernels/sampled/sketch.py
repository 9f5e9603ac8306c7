"""Makes the sketch of whole blocks of keys: after prefill in a launch of its own, and in a step within another."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels import absent
from sfi_compile.kernels.common.addressing import (
    Cache,
    cache_of,
    first_position,
    open_head,
    positions_of,
    read,
    tile_side,
)
from sfi_compile.kernels.common.balance import TINY
from sfi_compile.kernels.common.step import BLOCK, Batch
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.sampled import constants, rotation_for
from sfi_compile.kernels.sampled.addressing import Stored, locate, open_stored, sketch_of

_BLOCK = tl.constexpr(BLOCK)
_BITS, _LEVEL_WIDTH = map(tl.constexpr, (constants.BITS, constants.LEVEL_WIDTH))
_HASH_MIXER = tl.constexpr(constants.HASH_MIXER)
_SPREAD_FLOOR = tl.constexpr(constants.SPREAD_FLOOR)
_PAIRS, _GAP = map(tl.constexpr, (constants.BALANCE_PAIRS, constants.BALANCE_GAP))
_RANGE, _LEEWAY, _TINY = map(tl.constexpr, (constants.BALANCE_RANGE, constants.BALANCE_LEEWAY, TINY))
_TILE_ELEMENTS = 8192
_RUN = tl.constexpr(4)  # blocks a program


class Rotation(NamedTuple):
    matrix: Tensor  # [SIZE, SIZE], of ±1
    balance: Tensor
    SIZE: tl.constexpr  # of a padded key
    ROOT: tl.constexpr  # of that
    TILE: tl.constexpr  # keys, or columns of the matrix


def rotation_of(view: KVView) -> Rotation:
    assert view.sketch is not None
    size = len(matrix := rotation_for(view.keys.shape[3], view.keys.device))
    sizes = size, size**0.5, min(64, tile_side(_TILE_ELEMENTS // size))
    return Rotation._make((matrix, view.sketch.balance, *map(tl.constexpr, sizes)))


@triton.jit
def in_spreads(lines: tl.tensor, rotation: Rotation) -> tl.tuple:
    spread = tl.maximum(tl.sqrt(tl.sum(lines * lines, 1) / rotation.SIZE), _SPREAD_FLOOR)
    return (lines / spread[:, None]).to(tl.float16), spread


@triton.jit
def hashed(keys: tl.tensor) -> tl.tensor:
    bits, odd = keys.to(tl.float32).to(tl.uint32, bitcast=True), 2 * tl.arange(0, keys.shape[1]).to(tl.uint32) + 1
    return (tl.sum((bits ^ (bits >> 15)) * (odd * _HASH_MIXER)[None, :], 1) >> 16).to(tl.int16)


@triton.jit
def rotate(lines: tl.tensor, rotation: Rotation, columns: tl.tensor) -> tl.tensor:
    """Those columns of the rotated lines, times `ROOT`. The rows past the lines' own size would meet only padding."""
    return tl.dot(
        lines, tl.load(rotation.matrix + tl.arange(0, lines.shape[1])[:, None] * rotation.SIZE + columns[None, :])
    )


@triton.jit
def keys_at(cache: Cache, batch: Batch, origin: tl.tuple, logical: tl.tensor) -> tl.tuple:
    """The keys at those logical positions, 0 for negative ones, and their positions."""
    where = positions_of(batch, origin[2], first_position(batch, origin[2]), logical, logical >= 0)
    return read(cache, origin, where, logical >= 0)[0], where


@triton.jit
def locate_balance(cache: Cache, hashes: Stored, rotation: Rotation, origin: tl.tuple) -> tl.tuple:
    """Pointers to a head's balance, and their mask."""
    index, dims = origin[3] if hashes.data is None else origin[2] * cache.H + origin[3], tl.arange(0, cache.BLOCK_D)
    return rotation.balance + index * cache.D + dims, dims < cache.D


@triton.jit
def _excess(squares: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    exists = tl.arange(0, squares.shape[0]) < COUNT
    sizes = tl.log2(tl.minimum(tl.where(squares > _TINY, squares, _TINY), 1 / _TINY)) / 2
    sizes = tl.maximum(sizes, tl.max(sizes) - _RANGE)
    return sizes - tl.sum(tl.where(exists, sizes, 0.0)) / COUNT


@triton.jit
def find_balance(
    cache: Cache, batch: Batch, rotation: Rotation, origin: tl.tuple, q: tl.tensor, length: tl.tensor
) -> tl.tensor:
    """A row's own balance, from some of its keys and one step's queries."""
    squares = tl.zeros([cache.BLOCK_D], tl.float32)
    for first in range(0, _PAIRS, rotation.TILE):
        logical = (first + 1 + tl.arange(0, rotation.TILE)) * ((length - _GAP - 2) // _PAIRS)
        later = keys_at(cache, batch, origin, logical + _GAP)[0].to(tl.float32)
        differences = later - keys_at(cache, batch, origin, logical)[0].to(tl.float32)
        squares += tl.sum(differences * differences, 0)
    keys = _excess(squares, cache.D)
    exponents = tl.floor(tl.minimum((keys - _excess(tl.sum(q * q, 0), cache.D)) / 2, keys - _LEEWAY) + 0.5)
    return (1 << tl.maximum(exponents, 0.0).to(tl.int32)).to(tl.float32)


@triton.jit
def locate_centres(centres: Stored, cache: Cache, origin: tl.tuple, blocks: tl.tensor, live: tl.tensor) -> tl.tensor:
    dims, start = tl.arange(0, cache.BLOCK_D)[None, :], open_stored(centres, cache, origin[2], origin[3])
    if cache.PAGE % _BLOCK == 0 and centres.POSITION == centres.WIDTH:  # in one item, which makes the loads wide
        targets = locate(centres, start, cache, origin[2], blocks * _BLOCK, live) + dims
    else:
        targets = locate(centres, start, cache, origin[2], blocks * _BLOCK + dims // centres.WIDTH, live)
        targets += dims % centres.WIDTH
    return targets


@triton.jit
def sketch_run(
    cache: Cache,
    codes: Stored,
    scales: Stored,
    centres: Stored,
    hashes: Stored,
    batch: Batch,
    rotation: Rotation,
    origin: tl.tuple,
    blocks: tl.tuple,
    balance: tl.tensor,
) -> None:
    row, head, places = origin[2], origin[3], tl.arange(0, rotation.TILE)
    code_start, scale_start = open_stored(codes, cache, row, head), open_stored(scales, cache, row, head)
    CENTRE: tl.constexpr = open_stored(centres, cache, row, head).dtype.element_ty
    COLUMNS: tl.constexpr = min(codes.WIDTH, 32)
    MIDDLE: tl.constexpr = 2 ** (_BITS - 1)
    for block in range(blocks[0], blocks[1]):
        total, before = tl.zeros([cache.BLOCK_D], tl.float32), tl.maximum(block - 1, 0) * _BLOCK
        for start in range(before, before + _BLOCK, rotation.TILE):
            total += tl.sum(keys_at(cache, batch, origin, start + places)[0].to(tl.float32), 0)
        centre, alone = (total / _BLOCK).to(CENTRE)[None, :], tl.zeros([1, 1], tl.int32) + block
        tl.store(locate_centres(centres, cache, origin, alone, alone >= 0), centre)
        for start in range(block * _BLOCK, block * _BLOCK + _BLOCK, rotation.TILE):
            logical = start + places
            keys = keys_at(cache, batch, origin, logical)[0]
            if hashes.data is not None:
                hash_start = open_stored(hashes, cache, row, head)
                tl.store(locate(hashes, hash_start, cache, row, logical, logical >= 0), hashed(keys))
            centred, spread = in_spreads(
                (keys.to(tl.float32) - centre.to(tl.float32)) * (1 / balance)[None, :], rotation
            )
            products = tl.zeros([rotation.TILE, COLUMNS], tl.float32)
            for first in range(0, codes.WIDTH, COLUMNS):
                columns, packed = first + tl.arange(0, COLUMNS), tl.zeros([rotation.TILE, COLUMNS], tl.int32)
                for plane in range(8 // _BITS):
                    rotated = rotate(centred, rotation, columns + plane * codes.WIDTH) / rotation.ROOT
                    levels = tl.minimum(tl.maximum(tl.floor(rotated / _LEVEL_WIDTH), -MIDDLE), MIDDLE - 1)
                    products += (levels + 0.5) * rotated
                    packed |= (levels.to(tl.int32) + MIDDLE) << (plane * _BITS)
                targets = locate(codes, code_start, cache, row, logical, logical >= 0)[:, None] + columns[None, :]
                tl.store(targets, (packed - 128).to(tl.int8))
            scale = spread * rotation.SIZE / tl.maximum(tl.sum(products, 1), 1.0)
            halves = ((scale.to(tl.int32, bitcast=True) + 2**15) >> 16).to(tl.int16)
            tl.store(locate(scales, scale_start, cache, row, logical, logical >= 0), halves)
    tl.debug_barrier()


@triton.jit
def _sketch_spans(
    cache: Cache,
    codes: Stored,
    scales: Stored,
    centres: Stored,
    hashes: Stored,
    batch: Batch,
    rotation: Rotation,
    spans: tl.tensor,
) -> None:
    row, head = tl.program_id(1) // cache.H, tl.program_id(1) % cache.H
    begin = tl.load(spans + 2 * row) + tl.program_id(0) * _RUN
    stop = tl.minimum(begin + _RUN, tl.load(spans + 2 * row + 1))
    origin = open_head(cache, row, head)
    sources, exists = locate_balance(cache, hashes, rotation, origin)
    sketch_run(
        cache, codes, scales, centres, hashes, batch, rotation, origin, (begin, stop), tl.load(sources, exists, 1.0)
    )


def sketch_blocks(view: KVView, spans: list[range]) -> None:
    bounds = torch.tensor([(each.start, each.stop) for each in spans], dtype=torch.int32, device="cpu")
    codes, scales, centres, hashes = sketch_of(view)
    _sketch_spans[(triton.cdiv(max(map(len, spans)), _RUN.value), len(spans) * view.keys.shape[1])](
        cache_of(view), codes, scales, centres, hashes, absent(Batch), rotation_of(view),
        bounds.to(view.keys.device, non_blocking=True), num_warps=4, num_stages=1,
    )  # fmt: skip
