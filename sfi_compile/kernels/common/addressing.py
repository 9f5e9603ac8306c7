"""How kernels read and write K and V through a view."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels import absent
from sfi_compile.kernels.common.ptx import has_ptx, widened
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.sampled import padded_size


class Cache(NamedTuple):
    """A `KVView` as a kernel takes it. `k_block` to `k_element` are K's strides."""

    k: Tensor
    k_block: int
    k_head: int
    k_position: int
    k_element: int
    v: Tensor
    v_block: int
    v_head: int
    v_position: int
    v_element: int
    pages: Tensor | None
    pages_stride: int
    scales: Tensor | None
    addresses: Tensor | None
    PAGE: tl.constexpr  # 0 without pages
    H: tl.constexpr
    D: tl.constexpr
    E: tl.constexpr
    BLOCK_D: tl.constexpr
    BLOCK_E: tl.constexpr
    PTX: tl.constexpr


def cache_of(view: KVView | None) -> Cache:
    if view is None:
        return absent(Cache)
    (_, heads, _, head_size), value_size = view.keys.shape, view.values.shape[3]
    pages_stride, page = (0, 0) if view.pages is None else (view.pages.stride(0), view.page)
    sizes = (
        page,
        heads,
        head_size,
        value_size,
        *(tile_side(each) if view.codes is None else padded_size(each) for each in (head_size, value_size)),
        has_ptx(view.keys.device),
    )
    # Constants make each position's address cheaper. A pool's strides never change, nor does that of positions.
    constant = [view.pages is not None or axis == 2 for axis in range(4)]
    k, v = (
        [
            tl.constexpr(stride) if is_constant else stride
            for stride, is_constant in zip(each.stride(), constant, strict=True)
        ]
        for each in (view.keys, view.values)
    )
    stored = (view.keys, *k, view.values, *v)
    return Cache._make((*stored, view.pages, pages_stride, view.scales, view.addresses, *map(tl.constexpr, sizes)))


def tile_side(size: int) -> int:
    """The side of a tile that holds so many. tl.dot needs at least 16."""
    return max(16, triton.next_power_of_2(size))


@triton.jit
def open_head(cache: Cache, row: tl.tensor, head: tl.tensor, layer: tl.tensor = 0) -> tl.tuple:
    """What the functions below take as `origin`: the part of an address that is the same for all positions."""
    row, head, k, v = row.to(tl.int64), head.to(tl.int64), cache.k, cache.v
    if cache.addresses is not None:
        k = tl.multiple_of(tl.load(cache.addresses + 2 * layer).to(k.dtype), 16)
        v = tl.multiple_of(tl.load(cache.addresses + 2 * layer + 1).to(v.dtype), 16)
    if cache.pages is None:
        k, v = k + row * cache.k_block, v + row * cache.v_block
    return k + head * cache.k_head, v + head * cache.v_head, row, head


@triton.jit
def address(cache: Cache, origin: tl.tuple, positions: tl.tensor, live: tl.tensor) -> tl.tuple:
    """Pointers to K [len(positions), BLOCK_D] and their mask, then the same for V."""
    k, v, row, _ = origin
    positions = positions.to(tl.uint32)  # unsigned, since dividing and widening then cost less
    if cache.pages is not None:
        blocks = tl.load(cache.pages + row * cache.pages_stride + positions // cache.PAGE, live, 0)
        blocks = blocks.to(tl.uint32).to(tl.int64)
        k, v, positions = k + blocks * cache.k_block, v + blocks * cache.v_block, positions % cache.PAGE
    k_dims, v_dims = tl.arange(0, cache.BLOCK_D)[None, :], tl.arange(0, cache.BLOCK_E)[None, :]
    k = (k + positions.to(tl.int64) * cache.k_position)[:, None] + k_dims.to(tl.int64) * cache.k_element
    v = (v + positions.to(tl.int64) * cache.v_position)[:, None] + v_dims.to(tl.int64) * cache.v_element
    return k, live[:, None] & (k_dims < cache.D), v, live[:, None] & (v_dims < cache.E)


@triton.jit
def units_of(cache: Cache, origin: tl.tuple) -> tl.tuple:
    """What a stored key, and a stored value, is multiplied by."""
    if cache.scales is None:
        return 1.0, 1.0
    else:
        return tl.load(cache.scales + origin[3]), tl.load(cache.scales + cache.H + origin[3])


@triton.jit
def _scales(cache: Cache, origin: tl.tuple, positions: tl.tensor) -> tl.tuple:
    spread, units = tl.zeros(positions.shape, tl.float32), units_of(cache, origin)
    return (spread + units[0])[:, None], (spread + units[1])[:, None]


@triton.jit
def read_codes(
    cache: Cache,
    origin: tl.tuple,
    positions: tl.tensor,
    live: tl.tensor,
    DTYPE: tl.constexpr,
    ONCE: tl.constexpr = False,
) -> tl.tuple:
    """K and V without their units, which cost less after a product. What is read `ONCE` is the first to leave L2."""
    EVICTION: tl.constexpr = "evict_first" if ONCE else ""
    k_sources, k_live, v_sources, v_live = address(cache, origin, positions, live)
    k = tl.load(k_sources, k_live, 0.0, eviction_policy=EVICTION)
    v = tl.load(v_sources, v_live, 0.0, eviction_policy=EVICTION)
    return widened(k, DTYPE, cache.PTX), widened(v, DTYPE, cache.PTX)


@triton.jit
def read(cache: Cache, origin: tl.tuple, positions: tl.tensor, live: tl.tensor) -> tl.tuple:
    k_sources, k_live, v_sources, v_live = address(cache, origin, positions, live)
    k, v = tl.load(k_sources, k_live, 0.0), tl.load(v_sources, v_live, 0.0)
    if cache.scales is not None:
        k_scale, v_scale = _scales(cache, origin, positions)
        k, v = k.to(tl.float32) * k_scale, v.to(tl.float32) * v_scale
    return k, v


@triton.jit
def write(cache: Cache, origin: tl.tuple, positions: tl.tensor, live: tl.tensor, k: tl.tensor, v: tl.tensor) -> None:
    k_targets, k_live, v_targets, v_live = address(cache, origin, positions, live)
    if cache.scales is not None:
        k_scale, v_scale = _scales(cache, origin, positions)
        k, v = k.to(tl.float32) / k_scale, v.to(tl.float32) / v_scale
    tl.store(k_targets, k, k_live)
    tl.store(v_targets, v, v_live)


@triton.jit
def first_position(batch: tl.tuple, row: tl.tensor) -> tl.tensor:
    """The row's first valid position, or a negative number if it has holes."""
    return row.to(tl.int32) * 0 if batch.firsts is None else tl.load(batch.firsts + row)


@triton.jit
def positions_of(
    batch: tl.tuple, row: tl.tensor, first: tl.tensor, logical: tl.tensor, live: tl.tensor, HOLES: tl.constexpr = None
) -> tl.tensor:
    """The positions of logical ones. A loop that knows whether the row has `HOLES` spares the others a look-up."""
    positions = first + logical
    if batch.positions is not None and HOLES != 0:
        listed = tl.load(batch.positions + row.to(tl.int64) * batch.width + logical, live & (first < 0), 0)
        positions = listed if HOLES == 1 else tl.where(first < 0, listed, positions)
    return positions
