"""What the Selector's kernels share. A program covers a head, or a chunk of its candidates, if its row selects.

Whatever spans chunks, such as a running maximum, goes through `Ranking.totals` to the next kernel.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels.common.step import BLOCK, CHUNK, Step
from sfi_compile.kernels.slow_fast import PAPER_SUMS, Ranking

_BLOCK = tl.constexpr(BLOCK)
_SUMS = tl.constexpr(PAPER_SUMS)


class Work(NamedTuple):
    """A `Step` and a `Ranking`, as a kernel takes them."""

    selects: Tensor
    slots: Tensor
    lengths: Tensor
    offsets: Tensor
    scores: Tensor
    terms: Tensor
    totals: Tensor
    size: int  # N
    sink: int
    recent: int
    selected: int
    H: tl.constexpr
    G: tl.constexpr
    CHUNK: tl.constexpr
    CHUNKS: tl.constexpr


class Head(NamedTuple):
    index: tl.tensor  # among all rows' heads
    own: tl.tensor  # among all slots' heads
    offset: tl.tensor  # of its row's part of the scratch
    start: tl.tensor  # its first candidate's logical position
    count: tl.tensor  # of candidates
    is_slow: tl.tensor


def work_of(step: Step, ranking: Ranking) -> tuple[Work, tuple[int, int]]:
    """The work, and the grid that has a program for each head and chunk."""
    (_, heads, totals, chunks), batch, budget = ranking.totals.shape, step.batch, step.budget
    constants = map(tl.constexpr, (heads, totals - PAPER_SUMS, min(CHUNK, step.shape.capacity), chunks))
    rows = step.selects, batch.slots, batch.lengths, step.offsets
    sizes = ranking.scores.shape[1], budget.sink, budget.recent, budget.selected
    grid = step.head_count, triton.cdiv(step.shape.capacity, CHUNK)
    return Work._make((*rows, ranking.scores, ranking.terms, ranking.totals, *sizes, *constants)), grid


@triton.jit
def head_at(work: Work, index: tl.tensor) -> Head:
    index = index.to(tl.int64)
    row = index // work.H
    recent_start = tl.maximum(tl.load(work.lengths + row) - work.recent, 0)
    start, own = tl.minimum(recent_start, work.sink), tl.load(work.slots + row) * work.H + index % work.H
    offset = tl.load(work.offsets + row).to(tl.int64) * _BLOCK
    return Head(index, own, offset, start, recent_start - start, tl.load(work.selects + row) != 0)


@triton.jit
def my_chunk(work: Work) -> tl.tuple:
    """This program's head and candidates, and whether to skip them."""
    head, first = head_at(work, tl.program_id(0)), tl.program_id(1) * work.CHUNK
    return head, first + tl.arange(0, work.CHUNK), (head.is_slow == 0) | (first >= head.count)


@triton.jit
def line(scratch: tl.tensor, work: Work, head: Head, which: tl.tensor = 0, LINES: tl.constexpr = 1) -> tl.tensor:
    """Where a head's part of `scratch` [H, LINES, N] starts."""
    return scratch + (head.index % work.H * LINES + which) * work.size + head.offset


@triton.jit
def totals_of(work: Work, head: Head, which: tl.tensor) -> tl.tensor:
    """Where a head keeps one total for each chunk."""
    return work.totals + (head.index * (work.G + _SUMS) + which) * work.CHUNKS


@triton.jit
def load_totals(work: Work, head: Head, which: tl.tensor, count: tl.tensor, other: tl.tensor) -> tl.tensor:
    """The totals of the chunks that hold the first `count` entries."""
    chunks = tl.arange(0, work.CHUNKS)
    return tl.load(totals_of(work, head, which) + chunks, chunks * work.CHUNK < count, other)


@triton.jit
def roughly_below(offsets: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A mask that lets loads and stores be wide. A row's part of the scratch is longer still."""
    return offsets < tl.cdiv(count, 16) * 16
