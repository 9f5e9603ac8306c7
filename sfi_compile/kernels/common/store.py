"""Writes a step's own K and V into the cache, and keeps the accepted ones of a tree. One program takes a head."""

from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.common.addressing import Cache, cache_of, first_position, open_head, positions_of, read, write
from sfi_compile.kernels.common.overlap import await_inputs, overlap_arguments, release_next
from sfi_compile.kernels.common.step import Batch
from sfi_compile.kernels.common.view import KVView


@triton.jit
def store_head(cache: Cache, new: Cache, batch: Batch, origin: tl.tuple, BLOCK_W: tl.constexpr) -> None:
    row, tokens = origin[2], tl.arange(0, BLOCK_W)
    length = tl.load(batch.lengths + row)
    count = 1 if batch.queries is None else tl.load(batch.queries + row)
    k, v = read(new, open_head(new, row, origin[3]), tokens, tokens < count)
    is_fed = (tokens < count) & (length > 0)
    where = positions_of(batch, row, first_position(batch, row), length - count + tokens, is_fed)
    write(cache, origin, where, is_fed, k, v)


@triton.jit
def _store_kv(cache: Cache, new: Cache, batch: Batch, BLOCK_W: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    await_inputs(OVERLAP)
    release_next(OVERLAP)
    index = tl.program_id(0)
    store_head(cache, new, batch, open_head(cache, index // cache.H, index % cache.H), BLOCK_W)


def store_kv(attention: Attention, batch: Batch) -> None:
    if attention.new is None:
        return
    rows, heads, width, head_size = attention.new.keys.shape
    _store_kv[(rows * heads,)](
        cache_of(attention.view), cache_of(attention.new), batch, BLOCK_W=triton.next_power_of_2(width),
        num_warps=1 if width * head_size <= 1024 else 4, **overlap_arguments(batch.lengths.device),
    )  # fmt: skip


@triton.jit(do_not_specialize=["width"])
def _keep_paths(cache: Cache, lengths: tl.tensor, paths: tl.tensor, width: tl.tensor, BLOCK_W: tl.constexpr) -> None:
    row = tl.program_id(0) // cache.H
    origin, root = open_head(cache, row, tl.program_id(0) % cache.H, tl.program_id(1)), tl.load(lengths + row) - 1
    # A token only moves back, so going forward overwrites none that is yet to move.
    for start in tl.range(0, width, BLOCK_W, num_stages=1):
        depths = start + tl.arange(0, BLOCK_W)
        places = tl.load(paths + row * width + depths, depths < width, 0)
        moves = (places > depths) & (root >= 0)
        k, v = read(cache, origin, root + places, moves)
        tl.debug_barrier()
        write(cache, origin, root + depths, moves, k, v)


def keep_paths(views: list[KVView], addresses: Tensor, lengths: Tensor, paths: Tensor) -> None:
    cache = cache_of(replace(views[0], addresses=addresses))
    _keep_paths[len(lengths) * cache.H.value, len(views)](cache, lengths, paths.contiguous(), paths.shape[1], BLOCK_W=8)
