"""A sampled step's first kernels: which rows are fast, and for a ragged batch the work queue."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels.common.step import BLOCK, Batch, WorkItems
from sfi_compile.kernels.common.work_queue import enqueue
from sfi_compile.kernels.sampled import SampledStep, Slots, constants, exact_items, longest_run
from sfi_compile.kernels.sampled.draw import draws_count, strata_count

_BLOCK = tl.constexpr(BLOCK)
_FIXED_ITEMS, _LEAST_RUN = tl.constexpr(constants.PROBE_PARTS + 1), tl.constexpr(constants.LEAST_RUN)
_LEAST_SCANNED, _MOST_SCANNED = tl.constexpr(4), tl.constexpr(constants.MOST_SCANNED // BLOCK)  # blocks an item
_LEAST_READ = tl.constexpr(64)  # positions an item


class _Plan(NamedTuple):
    slow: Tensor
    selects: Tensor
    offsets: Tensor
    reads: Tensor
    sketched: Tensor
    sink: int
    recent: int
    selected: int
    max_interval: int
    most_read_whole: int
    BLOCK_ROWS: tl.constexpr


@triton.jit(do_not_specialize=["row_count", "scratch_blocks"])
def _open_sampled(batch: Batch, slots: Slots, plan: _Plan, row_count: tl.tensor, scratch_blocks: tl.tensor) -> None:
    rows = tl.arange(0, plan.BLOCK_ROWS)
    exists = rows < row_count
    lengths, own = tl.load(batch.lengths + rows, exists, 0), tl.load(batch.slots + rows, exists, 0)
    continues, ends = lengths > 0, tl.cumsum(tl.cdiv(lengths, _BLOCK))
    if batch.is_new is not None:
        continues &= tl.load(batch.is_new + rows, exists, 0) == 0
    ages, sketched = tl.load(slots.age + own, continues, 0) + 1, tl.load(slots.sketched + own, continues, 0)
    is_fast = (lengths > plan.most_read_whole) & (ends <= scratch_blocks) & (ages < plan.max_interval)
    if batch.is_slow is not None:
        is_fast &= tl.load(batch.is_slow + rows, exists, 0) == 0
    stops = tl.where(is_fast, lengths - plan.recent, 0)

    # Every thread has read the old state before any thread replaces it.
    tl.debug_barrier()
    tl.store(slots.age + own, tl.where(is_fast, ages, 0), lengths > 0)
    tl.store(slots.sketched + own, tl.maximum(sketched, tl.cdiv(stops, _BLOCK)), lengths > 0)
    tl.store(plan.slow + rows, (is_fast == 0).to(tl.int32), exists)
    tl.store(plan.selects + rows, is_fast.to(tl.int32), exists)
    tl.store(plan.offsets + rows, ends - tl.cdiv(lengths, _BLOCK), exists)
    tl.store(plan.sketched + rows, sketched, lengths > 0)
    sampled = plan.sink + draws_count(stops, plan.selected) + plan.recent
    tl.store(plan.reads + rows, tl.where(is_fast, sampled, lengths), exists)


@triton.jit(do_not_specialize=["row_count"])
def _fill_queue(
    batch: Batch,
    scan_query: WorkItems,
    scan: WorkItems,
    attend: WorkItems,
    plan: _Plan,
    row_count: tl.tensor,
    QUERY_ITEMS: tl.constexpr,
    SCAN_ITEMS: tl.constexpr,
    WHOLE_ITEMS: tl.constexpr,
    EXACT_ITEMS: tl.constexpr,
    LONGEST_RUN: tl.constexpr,
    MOST_DRAWS: tl.constexpr,
) -> None:
    """One program lists one row's items. The more work the step has, the larger they are."""
    rows = tl.arange(0, plan.BLOCK_ROWS)
    exists = rows < row_count
    lengths, scans = tl.load(batch.lengths + rows, exists, 0), tl.load(plan.selects + rows, exists, 0) != 0
    stops = tl.where(scans, lengths - plan.recent, 0)
    blocks = tl.cdiv(stops, _BLOCK)

    spare = tl.maximum(tl.sum(tl.where(scans, -_FIXED_ITEMS - 1, 0)) + QUERY_ITEMS, 1)
    run = tl.minimum(tl.maximum(tl.cdiv(tl.sum(blocks), spare), _LEAST_RUN), LONGEST_RUN)
    # Sketching a block takes far longer than weighing it.
    runs = tl.where(blocks > tl.load(plan.sketched + rows, scans, 0) + 1, _LEAST_RUN, run)
    enqueue(scan_query, tl.where(scans, tl.cdiv(blocks, runs) + _FIXED_ITEMS, 0))

    chunk = tl.minimum(tl.maximum(tl.cdiv(tl.sum(blocks), SCAN_ITEMS), _LEAST_SCANNED), _MOST_SCANNED)
    enqueue(scan, tl.cdiv(blocks, chunk))

    # An empty row still gets an item, so that some program writes its result.
    read = tl.maximum(tl.cdiv(tl.sum(tl.where(scans, 0, lengths).to(tl.int64)), WHOLE_ITEMS), _LEAST_READ)
    whole = tl.maximum(tl.cdiv(lengths, read.to(tl.int32)), exists.to(tl.int32))
    enqueue(attend, tl.where(scans, strata_count(stops, plan.selected, MOST_DRAWS) + EXACT_ITEMS, whole))


def open_sampled(step: SampledStep, slots: Slots) -> None:
    budget, shape, rows = step.budget, step.shape, len(step.reads)
    limits = budget.sink, budget.recent, budget.selected, budget.max_interval, budget.most_read_whole
    block_rows = tl.constexpr(max(32, triton.next_power_of_2(shape.slots)))
    plan = _Plan(step.slow, step.selects, step.offsets, step.reads, step.sketched, *limits, block_rows)
    _open_sampled[(1,)](step.batch, slots, plan, rows, shape.scratch // BLOCK)
    if (queue := step.queue) is not None:
        _fill_queue[(rows,)](
            step.batch, queue.scan_query, queue.scan, queue.attend, plan, rows,
            QUERY_ITEMS=max(constants.QUERY_ITEMS // shape.heads, 1),
            SCAN_ITEMS=max((constants.WIDE_SCAN_ITEMS if shape.width > 1 else constants.SCAN_ITEMS) // shape.heads, 1),
            WHOLE_ITEMS=max(constants.WHOLE_ITEMS // shape.heads, 1),
            EXACT_ITEMS=exact_items(budget), LONGEST_RUN=longest_run(shape.head_size), MOST_DRAWS=step.most_draws,
        )  # fmt: skip
