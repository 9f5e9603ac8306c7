"""How prefill's kernels reach keys by slot, which spares attention's loop the page table, and their shared terms."""

import torch
import triton
import triton.language as tl

from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.attention.softmax import Query, capped
from sfi_compile.kernels.common.addressing import Cache, tile_side
from sfi_compile.kernels.common.ptx import LOG2_E, widened
from sfi_compile.kernels.prefill import constants

_GOLDEN = tl.constexpr(constants.GOLDEN)


def widening(attention: Attention) -> int:
    """How many times the bytes of 128 16-bit elements a head takes in a tile. Wider heads get smaller tiles."""
    widest = tile_side(max(attention.query.shape[3], attention.view.values.shape[3]))
    # AMD's cards have less shared memory.
    return max(1, widest * attention.query.element_size() // (128 if torch.version.hip else 256))


@triton.jit
def slots_of(cache: Cache, origin: tl.tuple, positions: tl.tensor) -> tl.tensor:
    if cache.pages is not None:
        positions = positions.to(tl.uint32)
        blocks = tl.load(cache.pages + origin[2] * cache.pages_stride + positions // cache.PAGE)
        positions = blocks.to(tl.uint32) * cache.PAGE + positions % cache.PAGE
    return positions.to(tl.int32)


@triton.jit
def read_keys(cache: Cache, origin: tl.tuple, slots: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    lines = origin[0] + _offsets(cache, slots, cache.k_block, cache.k_position)
    return widened(_read(lines, cache.k_element, cache.D, cache.BLOCK_D), DTYPE, cache.PTX)


@triton.jit
def read_values(cache: Cache, origin: tl.tuple, slots: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    lines = origin[1] + _offsets(cache, slots, cache.v_block, cache.v_position)
    return widened(_read(lines, cache.v_element, cache.E, cache.BLOCK_E), DTYPE, cache.PTX)


@triton.jit
def _offsets(cache: Cache, slots: tl.tensor, block: tl.tensor, position: tl.tensor) -> tl.tensor:
    slots = slots.to(tl.uint32)
    if cache.pages is None:
        return slots.to(tl.int64) * position
    else:
        return (slots // cache.PAGE).to(tl.int64) * block + (slots % cache.PAGE).to(tl.int64) * position


@triton.jit
def _read(lines: tl.tensor, element: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    dims = tl.arange(0, BLOCK)[None, :]
    if SIZE == BLOCK:
        return tl.load(lines[:, None] + dims * element)
    else:
        return tl.load(lines[:, None] + dims * element, dims < SIZE, 0.0)


@triton.jit
def logits_of(query: Query, left: tl.tensor, right: tl.tensor, unit: tl.tensor, TIMES: tl.constexpr = 1) -> tl.tensor:
    """The logits to base 2, of queries and keys in either order."""
    products = tl.dot(left, tl.trans(right), input_precision="ieee")
    if query.cap is None:
        return products * (query.scale * unit * (LOG2_E * TIMES))
    else:
        return capped(query, products * (query.scale * unit)) * (LOG2_E * TIMES)


@triton.jit
def hashed(position: tl.tensor, layer: tl.tensor, member: tl.tensor) -> tl.tensor:
    """A uint32. KV heads share it, since their numbers depend on how a model is split up."""
    return _mixed(_mixed(position.to(tl.uint32)) + (layer * 1024 + member).to(tl.uint32))


@triton.jit
def golden(values: tl.tensor) -> tl.tensor:
    return values.to(tl.uint32) * tl.full([], _GOLDEN, tl.uint32)


@triton.jit
def _mixed(value: tl.tensor) -> tl.tensor:
    for _ in tl.static_range(2):
        value = golden(value)
        value ^= value >> 15
    return value
