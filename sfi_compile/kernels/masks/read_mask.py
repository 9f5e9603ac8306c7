"""One program handles one row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels.common.addressing import Cache, cache_of, open_head, positions_of, read
from sfi_compile.kernels.common.step import Batch
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.masks import PROBES, Trail, masked_from

_PROBES = tl.constexpr(PROBES)
_BLOCK = tl.constexpr(4096)


@triton.jit
def _load_valid(mask: tl.tensor, stride: tl.tensor, start: tl.tensor, end: tl.tensor, MASKED: tl.constexpr) -> tl.tuple:
    """A block of positions, and which are valid. `MASKED` is the largest value that masks: 0 for a bool mask."""
    positions = start + tl.arange(0, _BLOCK)
    return positions, (positions < end) & (
        tl.load(mask + positions * stride, positions < end, 0).to(tl.float32) > MASKED
    )


@triton.jit
def _scan_span(mask: tl.tensor, stride: tl.tensor, size: tl.tensor, MASKED: tl.constexpr) -> tl.tuple:
    firsts = tl.zeros([_BLOCK], tl.int32) + size
    counts = tl.zeros([_BLOCK], tl.int32)
    ends = tl.zeros([_BLOCK], tl.int32)
    for start in range(0, size, _BLOCK):
        positions, valid = _load_valid(mask, stride, start, size, MASKED)
        firsts = tl.where(valid, tl.minimum(firsts, positions), firsts)
        counts += valid.to(tl.int32)
        ends = tl.where(valid, positions + 1, ends)
    end = tl.max(ends)
    return tl.minimum(tl.min(firsts), end), tl.sum(counts), end


@triton.jit
def _list_positions(
    mask: tl.tensor, stride: tl.tensor, end: tl.tensor, table: tl.tensor, before: tl.tensor, MASKED: tl.constexpr
) -> tl.tensor:
    """Fills `table`, and returns how many of its first `before` entries that changed."""
    listed, changed = 0, 0
    for start in range(0, end, _BLOCK):
        positions, valid = _load_valid(mask, stride, start, end, MASKED)
        logical = listed + tl.cumsum(valid.to(tl.int32), 0) - 1
        known = valid & (logical < before)
        changed += tl.sum((known & (tl.load(table + logical, known, 0) != positions)).to(tl.int32))
        tl.debug_barrier()
        tl.store(table + logical, positions, valid)
        listed += tl.sum(valid.to(tl.int32))
    tl.debug_barrier()
    return changed


@triton.jit
def _probe(cache: Cache, batch: Batch, trail: Trail, row: tl.tensor, SAVE: tl.constexpr) -> tl.tensor:
    """Saves the probes, or counts the elements that differ from the saved ones."""
    first, newest = tl.load(batch.firsts + row), tl.load(batch.lengths + row) - 1
    dims, differing = tl.arange(0, cache.BLOCK_D)[None, :], 0
    for start in range(0, cache.H * _PROBES, 64):
        lines = start + tl.arange(0, 64)
        live, logical = lines < cache.H * _PROBES, newest - newest * (lines % _PROBES) // _PROBES
        keys, _ = read(
            cache, open_head(cache, row, lines // _PROBES), positions_of(batch, row, first, logical, live), live
        )
        saved = trail.probes + (row * cache.H * _PROBES + lines[:, None]) * cache.D + dims
        if SAVE:
            tl.store(saved, keys, live[:, None] & (dims < cache.D))
        else:
            differing += tl.sum((keys != tl.load(saved, live[:, None] & (dims < cache.D), 0.0)).to(tl.int32))
    return differing


@triton.jit(do_not_specialize=["size"])
def _read_mask(
    cache: Cache, batch: Batch, trail: Trail, mask: tl.tensor, strides: tl.tuple, size: tl.tensor, MASKED: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    before, changed = tl.load(batch.lengths + row), 0
    if mask is None:
        first, length, end = size * 0, size, size
    else:
        mask += row * strides[0]
        first, length, end = _scan_span(mask, strides[1], size, MASKED)
        if end - first != length:
            changed = _list_positions(mask, strides[1], end, batch.positions + row * batch.width, before, MASKED)
        first = tl.where(end - first == length, first, -1)
    grew = (first == tl.load(batch.firsts + row)) & (length == before + 1) & (end == tl.load(trail.ends + row) + 1)
    continues = grew & (before > 0) & (changed == 0) & (tl.load(trail.closed + row) != 0)
    if continues:
        continues = _probe(cache, batch, trail, row, False) == 0
    restarts = tl.where(continues | (length == 0), 0, tl.load(trail.restarts + row) + 1)

    # Every thread has read the old state before any thread replaces it.
    tl.debug_barrier()
    tl.store(batch.firsts + row, first)
    tl.store(batch.lengths + row, length)
    tl.store(batch.is_new + row, tl.where(continues, 0, 1))
    tl.store(trail.ends + row, end)
    tl.store(trail.closed + row, 0)
    tl.store(trail.restarts + row, restarts)


@triton.jit
def _save_probes(cache: Cache, batch: Batch, trail: Trail) -> None:
    row = tl.program_id(0).to(tl.int64)
    tl.store(trail.closed + row, 1)
    if tl.load(batch.lengths + row) > 0:
        _probe(cache, batch, trail, row, True)


def read_mask(mask: Tensor | None, probed: KVView, batch: Batch, trail: Trail) -> None:
    strides = (0, 0) if mask is None else mask.stride()
    masked = 0.0 if mask is None or mask.dtype == torch.bool else masked_from(mask.dtype)
    _read_mask[(len(batch.slots),)](
        cache_of(probed), batch, trail, mask, strides=strides, size=probed.keys.shape[2], MASKED=masked, num_warps=16
    )


def save_probes(probed: KVView, batch: Batch, trail: Trail) -> None:
    _save_probes[(len(batch.slots),)](cache_of(probed), batch, trail, num_warps=16)
