"""One program handles one row, in all layers."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels import absent
from sfi_compile.kernels.draw.kernel import kept_before
from sfi_compile.kernels.guard import TRIGGER_MISS
from sfi_compile.kernels.schedule import BoundaryTable
from sfi_compile.kernels.sketch import position_bytes
from sfi_compile.kernels.step import BLOCK, Batch, Heads, Shape, Step

_TRIGGER_MISS = tl.constexpr(TRIGGER_MISS)
_BLOCK = tl.constexpr(BLOCK)


class _Schedule(NamedTuple):
    slow: Tensor
    offsets: Tensor
    counters: Tensor
    layer_stride: int  # in heads
    recent: int
    sink: int
    selected: int
    max_interval: int
    most_read_whole: int
    SKETCH_BYTES: tl.constexpr  # of a position, or 0
    KV_BYTES: tl.constexpr
    FAR_GUARD: tl.constexpr
    L: tl.constexpr
    H: tl.constexpr
    BLOCK_HEADS: tl.constexpr
    BLOCK_ROWS: tl.constexpr


class _Trigger(NamedTuple):
    token_stride: int
    token_class: Tensor
    vocabulary: int
    next_state: Tensor
    states: int
    min_interval: int
    ON_BOUNDARY: tl.constexpr
    MISSES: tl.constexpr  # a head's, which the drift guard lets it sit out by; 0 without that guard


@triton.jit
def _my_row(batch: Batch, schedule: _Schedule) -> tl.tuple:
    """Its length, the blocks of scratch before it, where its heads' flags and state are, and which heads exist."""
    row, lines, earlier = tl.program_id(0), tl.arange(0, schedule.BLOCK_HEADS), tl.arange(0, schedule.BLOCK_ROWS)
    blocks = tl.sum(tl.cdiv(tl.load(batch.lengths + earlier, earlier < row, 0), _BLOCK))
    across = lines // schedule.H * schedule.layer_stride + lines % schedule.H
    flags, own = schedule.slow + across + row * schedule.H, across + tl.load(batch.slots + row) * schedule.H
    return tl.load(batch.lengths + row), blocks, flags, own, lines < schedule.L * schedule.H


@triton.jit
def _count_fast_reads(
    schedule: _Schedule, heads: Heads, starts: tl.tensor, is_fast: tl.tensor, length: tl.tensor
) -> None:
    reads = tl.where(is_fast, kept_before(starts, schedule.sink, schedule.selected, heads) + length - starts, 0)
    tl.atomic_add(schedule.counters + 3, tl.sum(reads.to(tl.int64)), sem="relaxed")


@triton.jit(do_not_specialize=["scratch_blocks"])
def _open_step(batch: Batch, heads: Heads, schedule: _Schedule, trigger: _Trigger, scratch_blocks: tl.tensor) -> None:
    length, offset, flags, own, exists = _my_row(batch, schedule)
    row, live = tl.program_id(0), exists & (length > 0)
    continues, fits = tl.load(batch.is_new + row) == 0, offset + tl.cdiv(length, _BLOCK) <= scratch_blocks
    if schedule.SKETCH_BYTES > 0:
        fits &= continues & (length > schedule.most_read_whole)
    steps = tl.load(heads.steps + own, live & continues, -1) + 1
    ages = tl.load(heads.age + own, live, 0) + 1
    starts = tl.load(heads.recent_start + own, live & fits, 0)
    is_slow = (ages >= schedule.max_interval) | (continues == 0) | (tl.load(heads.forced + own, live, 0) != 0)
    if trigger.next_state is not None:
        before = tl.load(heads.boundary + own, live & continues, 0)
        token = tl.load(batch.tokens + row * trigger.token_stride)
        token_class = tl.load(trigger.token_class + token, (token >= 0) & (token < trigger.vocabulary), 0)
        after = tl.load(trigger.next_state + token_class * trigger.states + before)
        fired = after % 2 == 1 if trigger.ON_BOUNDARY else (before % 2 == 1) & (after % 2 == 0)
        if trigger.MISSES > 0:
            misses = tl.zeros([schedule.BLOCK_HEADS], tl.float32)
            for member in range(trigger.MISSES):
                misses += tl.load(heads.miss + own * trigger.MISSES + member, live, 0.0)
            fired &= misses / trigger.MISSES >= _TRIGGER_MISS
        is_slow |= fired & (ages >= trigger.min_interval)
    is_slow &= live & fits

    # Every thread has read the old state before any thread replaces it.
    tl.debug_barrier()
    if trigger.next_state is not None:
        tl.store(heads.boundary + own, after, live)
    tl.store(heads.steps + own, steps, live)
    tl.store(heads.sketched + own, 0, live & (continues == 0))
    tl.store(heads.age + own, tl.where(fits, ages, schedule.max_interval), live)
    tl.store(heads.recent_start + own, starts, live)
    tl.store(flags, is_slow.to(tl.int32), exists)
    tl.store(schedule.offsets + row, offset)
    if schedule.FAR_GUARD:
        _count_fast_reads(schedule, heads, starts, live & (is_slow == 0), length)


@triton.jit
def _close_step(batch: Batch, heads: Heads, schedule: _Schedule) -> None:
    length, blocks_before, flags, own, exists = _my_row(batch, schedule)
    if length == 0:
        return
    is_slow, stop = tl.load(flags, exists, 0) != 0, tl.maximum(length - schedule.recent, 0)
    starts = tl.where(is_slow, stop, tl.load(heads.recent_start + own, exists & (is_slow == 0), 0))
    tl.store(heads.age + own, 0, is_slow)
    tl.store(heads.recent_start + own, stop, is_slow)

    all_heads, slow_heads = tl.sum(exists.to(tl.int64)), tl.sum(is_slow.to(tl.int64))
    if schedule.SKETCH_BYTES > 0:
        tl.store(heads.sketched + own, tl.cdiv(stop, _BLOCK), is_slow)
        reads, scanned, is_subset = (
            slow_heads * 0,
            slow_heads * stop * schedule.SKETCH_BYTES // schedule.KV_BYTES,
            exists,
        )
        slow_heads = tl.sum((exists & (is_slow | (starts == 0))).to(tl.int64))
    else:
        reads, scanned, is_subset = slow_heads * length, slow_heads * 0, exists & (is_slow == 0)
    counts = ((blocks_before == 0).to(tl.int64), all_heads, slow_heads, reads, all_heads * length, scanned)
    for which in tl.static_range(6):
        tl.atomic_add(schedule.counters + which, counts[which], sem="relaxed")
    if not schedule.FAR_GUARD:
        _count_fast_reads(schedule, heads, starts, is_subset, length)


def _schedule_of(step: Step, shape: Shape, counters: Tensor) -> _Schedule:
    (layers, rows, heads), policy = step.slow.shape, step.policy
    blocks = triton.next_power_of_2(layers * heads), max(32, triton.next_power_of_2(rows))
    sizes = position_bytes(shape, policy.bits)
    constants = map(tl.constexpr, (*sizes, policy.far_limit is not None, layers, heads, *blocks))
    limits = policy.recent, policy.sink, policy.selected, policy.max_interval, policy.most_read_whole
    return _Schedule._make((step.slow, step.offsets, counters, step.slow.stride(0), *limits, *constants))


def open_step(step: Step, shape: Shape, boundaries: BoundaryTable | None, counters: Tensor) -> None:
    batch, policy, trigger = step.batch, step.policy, absent(_Trigger)
    if boundaries is not None and batch.tokens is not None:
        trigger = _Trigger(
            token_stride=batch.tokens.stride(0),
            token_class=boundaries.token_class,
            vocabulary=len(boundaries.token_class),
            next_state=boundaries.next_state,
            states=boundaries.next_state.shape[1],
            min_interval=policy.min_interval,
            ON_BOUNDARY=tl.constexpr(policy.fire_on_boundary),
            MISSES=tl.constexpr(0 if policy.drift_limit is None else step.heads.miss.shape[-1]),
        )
    schedule = _schedule_of(step, shape, counters)
    _open_step[(len(batch.slots),)](
        batch, step.heads, schedule, trigger, scratch_blocks=shape.scratch // BLOCK, num_warps=8
    )


def close_step(step: Step, shape: Shape, counters: Tensor) -> None:
    _close_step[(len(step.batch.slots),)](step.batch, step.heads, _schedule_of(step, shape, counters), num_warps=8)
