"""How kernels reach a view's sketch."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels import absent
from sfi_compile.kernels.common.addressing import Cache
from sfi_compile.kernels.common.step import BLOCK
from sfi_compile.kernels.common.view import KVView

_BLOCK = tl.constexpr(BLOCK)


class Stored(NamedTuple):
    """One tensor of a `Sketch`, and its strides. The `WIDTH` elements of a position are adjacent."""

    data: Tensor
    block: int
    head: int
    addresses: Tensor | None
    WHICH: tl.constexpr  # of `addresses`
    POSITION: tl.constexpr
    WIDTH: tl.constexpr


def sketch_of(view: KVView) -> list[Stored]:
    """The codes, scales, centres and hashes."""
    assert view.sketch is not None and (view.pages is None or view.page % 16 == 0)
    parts = [_stored(each, view.sketch.addresses, which) for which, each in enumerate(view.sketch.tensors)]
    return [*parts, absent(Stored) if view.sketch.hashes is None else _stored(view.sketch.hashes, None, 0)]


def _stored(tensor: Tensor, addresses: Tensor | None, which: int) -> Stored:
    constants = map(tl.constexpr, (which, tensor.stride(2), tensor.shape[3]))
    return Stored._make((tensor, *tensor.stride()[:2], addresses, *constants))


@triton.jit
def open_stored(stored: Stored, cache: Cache, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    """What `locate` takes as `start`."""
    start = stored.data
    if stored.addresses is not None:
        start = tl.multiple_of(tl.load(stored.addresses + stored.WHICH).to(start.dtype), 16)
    if cache.pages is None:
        start += row * stored.block
    return start + head * stored.head


@triton.jit
def locate(
    stored: Stored, start: tl.tensor, cache: Cache, row: tl.tensor, logical: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """Pointers to the first element of each of these logical positions."""
    if cache.pages is not None:
        blocks = tl.load(cache.pages + row * cache.pages_stride + logical // cache.PAGE, live, 0)
        start, logical = start + blocks.to(tl.int64) * stored.block, logical % cache.PAGE
    return start + logical * stored.POSITION


@triton.jit
def look_up_blocks(cache: Cache, row: tl.tensor, begin: tl.tensor, end: tl.tensor, MOST: tl.constexpr) -> tl.tuple:
    """The starts and the pages of the blocks in a range of up to `MOST` positions, for `locate_in_tile`.

    If no block spans pages, that spares a loop its look-ups.
    """
    firsts = begin + tl.arange(0, MOST // _BLOCK) * _BLOCK
    if cache.pages is not None and cache.PAGE % _BLOCK == 0:
        return firsts, tl.load(cache.pages + row * cache.pages_stride + firsts // cache.PAGE, firsts < end, 0)
    else:
        return firsts, firsts


@triton.jit
def locate_in_tile(
    stored: Stored,
    start: tl.tensor,
    cache: Cache,
    row: tl.tensor,
    blocks: tl.tuple,
    first: tl.tensor,
    places: tl.tensor,
    live: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The pointers of `locate`, for those places of the whole blocks that start at `first`."""
    if cache.pages is not None and cache.PAGE % _BLOCK == 0:
        offsets = tl.zeros(places.shape, tl.int64)
        for place in tl.static_range(0, TILE, _BLOCK):
            page = tl.sum(tl.where(blocks[0] == first + place, blocks[1], 0)).to(tl.int64)
            within = (first + place) // _BLOCK % (cache.PAGE // _BLOCK) * _BLOCK - place
            offsets = tl.where(places >= place, page * stored.block + within * stored.POSITION, offsets)
        return start + offsets + places * stored.POSITION
    else:
        return locate(stored, start, cache, row, first + places, live)
