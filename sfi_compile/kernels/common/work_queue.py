"""How a program finds its work items. With `absent(WorkItems)` it has one, which its place in the grid names."""

from typing import NamedTuple

import triton
import triton.language as tl

from sfi_compile.kernels.common.step import WorkItems


class WorkItem(NamedTuple):
    """One program's turn of work on one head."""

    index: tl.tensor  # of its head, among all rows' heads
    number: tl.tensor  # among that head's items
    count: tl.tensor  # of those
    first: tl.tensor  # of those, among all heads' items


@triton.jit
def my_turns(items: WorkItems, H: tl.constexpr) -> tl.tuple:
    """The start, stop and stride of this program's turns."""
    if items.table is None:
        return 0, 1, 1
    else:
        return tl.program_id(0), tl.load(items.total) * H, tl.num_programs(0)


@triton.jit
def item_at(items: WorkItems, turn: tl.tensor, H: tl.constexpr) -> WorkItem:
    if items.table is None:
        index = tl.program_id(1).to(tl.int64)
        return WorkItem(index, tl.program_id(0), tl.num_programs(0), index * tl.num_programs(0))
    else:
        entry = items.table + turn // H * 4
        row, before, count = tl.load(entry), tl.load(entry + 1) * H, tl.load(entry + 2)
        head, number = (turn - before) // count, (turn - before) % count
        return WorkItem((row * H + head).to(tl.int64), number, count, (turn - number).to(tl.int64))


@triton.jit
def enqueue(items: WorkItems, counts: tl.tensor) -> None:
    """Lists the items of the row that has this program's number. `counts` has each row's."""
    row, rows = tl.program_id(0), tl.arange(0, counts.shape[0])
    first, count = tl.sum(tl.where(rows < row, counts, 0)), tl.sum(tl.where(rows == row, counts, 0))
    tl.store(items.total, tl.sum(counts), row == 0)
    for start in range(0, count, 128):
        numbers = start + tl.arange(0, 128)
        entries = items.table + (first + numbers) * 4
        tl.store(entries, row, numbers < count)
        tl.store(entries + 1, first, numbers < count)
        tl.store(entries + 2, count, numbers < count)
