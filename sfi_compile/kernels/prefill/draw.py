"""The self-check, which sums each gain's variance over blocks of keys, and the draw, which walks a chunk's keys."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels.attention import LOWEST_LOGIT
from sfi_compile.kernels.common.addressing import Cache, cache_of, open_head
from sfi_compile.kernels.common.ptx import ceiling, log2, scatter
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.prefill import Chunks, Sample, constants
from sfi_compile.kernels.prefill.addressing import hashed, slots_of

_CHECKED, _WALKED = 1024, 4096  # keys at a time
_GRANULE, _REACH, _FADE = map(tl.constexpr, (constants.GRANULE, constants.REACH, constants.FADE))
_LEVELS, _LEAST_GAIN, _GAIN_STEP = map(tl.constexpr, (constants.LEVELS, constants.LEAST_GAIN, constants.GAIN_STEP))
_LEAST_WEIGHT, _BITS = tl.constexpr(constants.LEAST_WEIGHT), tl.constexpr(constants.CERTAIN_BITS)
_CERTAIN = tl.constexpr(1 << constants.CERTAIN_BITS)
_LOWEST_LOGIT, _PADDING = tl.constexpr(LOWEST_LOGIT), tl.constexpr(constants.PADDING)


@triton.jit
def _widened(shares: tl.tensor, positions: tl.tensor, stop: tl.tensor) -> tl.tuple:
    """A half's m and its weights, at positions [granules, GRANULE]."""
    own = tl.load(shares + positions, positions < stop, 0.0).to(tl.float32)
    around = own
    for step in tl.static_range(-_REACH, _REACH + 1):
        if step != 0:
            other = positions + step * _GRANULE
            around = tl.maximum(around, tl.load(shares + other, (other >= 0) & (other < stop), 0.0).to(tl.float32))
    return own * own, tl.maximum(own, tl.maximum(tl.max(around, 1) * _FADE, _LEAST_WEIGHT)[:, None])


@triton.jit(do_not_specialize=["start"])
def _check_gains(
    shares: tl.tensor,
    weights: tl.tensor,
    variances: tl.tensor,
    room: tl.tensor,
    start: tl.tensor,
    CHUNK: tl.constexpr,
    NEAR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    block, chunk = tl.program_id(0), tl.program_id(1)
    own, far = (tl.program_id(2) * tl.num_programs(1) + chunk).to(tl.int64), start + chunk * CHUNK - NEAR
    if block * BLOCK >= far:
        return
    positions = block * BLOCK + tl.arange(0, BLOCK // _GRANULE)[:, None] * _GRANULE + tl.arange(0, _GRANULE)[None, :]
    stop = tl.cdiv(far, _GRANULE) * _GRANULE  # so that a granule is one load
    first_squares, first = _widened(shares + own * 2 * room, positions, stop)
    second_squares, second = _widened(shares + (own * 2 + 1) * room, positions, stop)
    tl.store(weights + own * room + positions, tl.sqrt((first * first + second * second) / 2), positions < stop)
    first, second = 1 / first, 1 / second
    for level in tl.static_range(_LEVELS):
        inverse = 2.0 ** -(_LEAST_GAIN + _GAIN_STEP * level)
        both = second_squares * tl.maximum(first * inverse - 1, 0.0) + first_squares * tl.maximum(
            second * inverse - 1, 0.0
        )
        tl.store(variances + (own * tl.num_programs(0) + block) * _LEVELS + level, tl.sum(both) / 2)


@triton.jit
def _gain(variances: tl.tensor, blocks: tl.tensor, limit: tl.tensor) -> tl.tensor:
    levels, sums = tl.arange(0, _LEVELS), tl.zeros([64, _LEVELS], tl.float32)
    for first in range(0, blocks, 64):
        lines = first + tl.arange(0, 64)[:, None]
        sums += tl.load(variances + lines * _LEVELS + levels[None, :], lines < blocks, 0.0)
    by_level = tl.sum(sums, 0)
    level = tl.min(tl.where(by_level < limit, levels, _LEVELS - 1))
    under, over = tl.sum(tl.where(levels == level, by_level, 0.0)), tl.sum(tl.where(levels == level - 1, by_level, 0.0))
    part = tl.where(over > limit, (limit - under) / tl.maximum(over - under, 1e-30), 0.0)
    return tl.exp2(level.to(tl.float32) * _GAIN_STEP + _LEAST_GAIN) / (1 + part * (2.0**_GAIN_STEP - 1))


@triton.jit(do_not_specialize=["blocks", "row", "start", "width", "layer", "sink"])
def _draw_keys(
    cache: Cache,
    sample: Sample,
    weights: tl.tensor,
    variances: tl.tensor,
    skipped: tl.tensor,
    room: tl.tensor,
    blocks: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    width: tl.tensor,
    layer: tl.tensor,
    sink: tl.tensor,
    limit: tl.tensor,
    CHUNK: tl.constexpr,
    NEAR: tl.constexpr,
    CHECKED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    chunk, head = tl.program_id(0), tl.program_id(1)
    own, far = (head * tl.num_programs(0) + chunk).to(tl.int64), tl.maximum(start + chunk * CHUNK - NEAR, 0)
    gain = _gain(variances + own * blocks * _LEVELS, tl.cdiv(far, CHECKED), limit)
    origin, slots, log_weights = open_head(cache, row, head), sample.slots + own * room, sample.log_weights + own * room
    count, carry = far * 0, (hashed(start + chunk * CHUNK, layer, 1023) % _CERTAIN).to(tl.int32)
    for first in range(0, far, BLOCK):
        positions = first + tl.arange(0, BLOCK)
        own_weights = tl.load(weights + own * room + positions, positions < tl.cdiv(far, _GRANULE) * _GRANULE, 0.0)
        chances = ceiling(tl.minimum(own_weights.to(tl.float32) * gain, 1.0) * _CERTAIN, cache.PTX)
        chances = tl.minimum(tl.maximum(chances, 1), _CERTAIN)  # whatever a NaN has become
        chances = tl.where(positions < far, tl.where(positions < sink, _CERTAIN, chances), 0)
        ends = tl.cumsum(chances, 0) + carry
        places, is_drawn = count + (ends >> _BITS) - 1, ends >> _BITS > (ends - chances) >> _BITS
        scatter(slots + places, slots_of(cache, origin, tl.minimum(positions, far)), is_drawn, cache.PTX)
        scatter(
            log_weights + places, -log2(tl.maximum(chances, 1).to(tl.float32), cache.PTX) + _BITS, is_drawn, cache.PTX
        )
        carry += tl.sum(chances)
        count, carry = count + (carry >> _BITS), carry % _CERTAIN
    padding = count + tl.arange(0, _PADDING)
    tl.store(slots + padding, slots_of(cache, origin, padding * 0))
    tl.store(log_weights + padding, tl.full([_PADDING], _LOWEST_LOGIT, tl.float32))
    tl.store(sample.counts + own, count)
    tl.atomic_add(skipped, (far - count).to(tl.int64) * tl.minimum(width - chunk * CHUNK, CHUNK), sem="relaxed")


def draw_keys(shares: Tensor, view: KVView, chunks: Chunks, sink: int, limit: float, skipped: Tensor) -> Sample:
    heads, sampled, _, room = shares.shape
    blocks, sizes = triton.cdiv(room, _CHECKED), {"CHUNK": constants.CHUNK, "NEAR": constants.NEAR}
    weights = shares.new_empty(heads, sampled, room)
    variances = shares.new_empty(heads, sampled, blocks, constants.LEVELS, dtype=torch.float32)
    _check_gains[(blocks, sampled, heads)](
        shares, weights, variances, room, chunks.start, **sizes, BLOCK=_CHECKED, num_warps=2
    )
    slots, log_weights = (torch.empty_like(weights, dtype=dtype) for dtype in (torch.int32, torch.float32))
    sample = Sample(slots, log_weights, slots.new_empty(heads, sampled))
    _draw_keys[(sampled, heads)](
        cache_of(view), sample, weights, variances, skipped, room,
        blocks=blocks, row=chunks.row, start=chunks.start, width=chunks.width, layer=chunks.layer, sink=sink,
        limit=limit, **sizes, CHECKED=_CHECKED, BLOCK=_WALKED, num_warps=16,
    )  # fmt: skip
    return sample
