"""The first kernel of a step of the paper's method, whose one program decides which rows are slow."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels import absent
from sfi_compile.kernels.common.step import BLOCK, Batch
from sfi_compile.kernels.slow_fast import Slots, SlowFastStep, Trigger

_BLOCK = tl.constexpr(BLOCK)


class _Plan(NamedTuple):
    slow: Tensor
    selects: Tensor
    offsets: Tensor
    reads: Tensor
    recent_starts: Tensor
    recent: int
    most_kept: int
    max_interval: int
    BLOCK_ROWS: tl.constexpr


class _Trigger(NamedTuple):
    tokens: Tensor
    token_stride: int
    token_class: Tensor
    vocabulary: int
    next_state: Tensor
    states: int
    min_interval: int
    ON_BOUNDARY: tl.constexpr


@triton.jit(do_not_specialize=["row_count", "scratch_blocks"])
def _open_slow_fast(
    batch: Batch, slots: Slots, plan: _Plan, trigger: _Trigger, row_count: tl.tensor, scratch_blocks: tl.tensor
) -> None:
    rows = tl.arange(0, plan.BLOCK_ROWS)
    exists = rows < row_count
    lengths, own = tl.load(batch.lengths + rows, exists, 0), tl.load(batch.slots + rows, exists, 0)
    continues, ends = lengths > 0, tl.cumsum(tl.cdiv(lengths, _BLOCK))
    if batch.is_new is not None:
        continues &= tl.load(batch.is_new + rows, exists, 0) == 0
    ages = tl.where(continues, tl.load(slots.age + own, continues, 0), plan.max_interval) + 1
    starts, is_slow = tl.load(slots.recent_start + own, continues, 0), ages >= plan.max_interval
    if batch.is_slow is not None:
        is_slow |= tl.load(batch.is_slow + rows, exists, 0) != 0
    after = tl.load(slots.boundary + own, continues, 0)
    if trigger.tokens is not None:
        before, tokens = after, tl.load(trigger.tokens + rows * trigger.token_stride, exists, -1)
        classes = tl.load(trigger.token_class + tokens, (tokens >= 0) & (tokens < trigger.vocabulary), 0)
        after = tl.load(trigger.next_state + classes * trigger.states + before)
        fired = after % 2 == 1 if trigger.ON_BOUNDARY else (before % 2 == 1) & (after % 2 == 0)
        is_slow |= fired & (ages >= trigger.min_interval)
    fits = (lengths > 0) & (ends <= scratch_blocks)
    starts = tl.where(fits & (is_slow == 0) & (starts > plan.most_kept), starts, 0)

    # Every thread has read the old state before any thread replaces it.
    tl.debug_barrier()
    tl.store(slots.age + own, tl.where(fits, tl.where(is_slow, 0, ages), plan.max_interval), lengths > 0)
    tl.store(slots.boundary + own, after, lengths > 0)
    tl.store(slots.recent_start + own, tl.maximum(lengths - plan.recent, 0), fits & is_slow)
    tl.store(plan.slow + rows, (is_slow | (fits == 0)).to(tl.int32), exists)
    tl.store(plan.selects + rows, (fits & is_slow).to(tl.int32), exists)
    tl.store(plan.offsets + rows, ends - tl.cdiv(lengths, _BLOCK), exists)
    tl.store(plan.recent_starts + rows, starts, exists)
    tl.store(plan.reads + rows, tl.minimum(starts, plan.most_kept) + lengths - starts, exists)


def open_slow_fast(step: SlowFastStep, slots: Slots, trigger: Trigger | None) -> None:
    budget, shape, flat = step.budget, step.shape, absent(_Trigger)
    if trigger is not None:
        flat = _Trigger(
            tokens=trigger.tokens,
            token_stride=trigger.tokens.stride(0),
            token_class=trigger.table.token_class,
            vocabulary=len(trigger.table.token_class),
            next_state=trigger.table.next_state,
            states=trigger.table.next_state.shape[1],
            min_interval=trigger.min_interval,
            ON_BOUNDARY=tl.constexpr(trigger.on_boundary),
        )
    limits = budget.recent, budget.most_kept, budget.max_interval
    block_rows = tl.constexpr(max(32, triton.next_power_of_2(shape.slots)))
    plan = _Plan(step.slow, step.selects, step.offsets, step.reads, step.recent_starts, *limits, block_rows)
    _open_slow_fast[(1,)](step.batch, slots, plan, flat, len(step.reads), shape.scratch // BLOCK)
