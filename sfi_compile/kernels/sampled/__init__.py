"""The sampled method's kernels and memory: the sketch of K, its scan, and attention over a weighted sample.

Keys are sketched a block of `BLOCK` logical positions at a time, less a *centre*: the mean of the block before, or the
first block's own. So a block's sketch depends on no later block, and rows that share a prefix agree on it. Each
position stores its share of the centre. That has the keys' dtype, and a scale has float32's range, so any K fits.

A key is balanced, padded and rotated. Byte i of its codes holds elements i, i + W, ..., from the low bits up.
Their levels count from 0, but for the highest, which is signed. So a mask alone gives any of them, times a power of 2.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sfi_compile.kernels.common.step import BLOCK, Batch, Budget, Shape, Step, WorkItems, next_power_of_2, round_up
from sfi_compile.kernels.common.view import Sketch
from sfi_compile.kernels.sampled import constants
from sfi_compile.kernels.sampled.constants import BITS, PROBE_PARTS


class Scratch(NamedTuple):
    """What one layer's kernels hand on. An estimated logit is scale · (unit · codes·query + shift) + offset."""

    query: Tensor  # [B, H, lines, padded size], int8, rotated
    terms: Tensor  # [B, H, 2 + PROBE_PARTS, lines]: unit, shift, and each part's log-sum
    offsets: Tensor  # [H, N / BLOCK, lines]: the logit of each block's centre
    weights: Tensor  # [H, N]: what the scan leaves for the draw, as the upper halves of float32 values
    scanned: Tensor  # [B, H]: how many of those are ready, where launches overlap
    drawn: Tensor  # [B, H, width]: logical positions; 0 where no draw filled the place
    log_weights: Tensor  # [B, H, width]: added to the logits of those
    reads: Tensor  # [1], int64: the count of positions read, from which the draw takes those that it spares
    width: int
    blocks: int  # N / BLOCK
    capacity: int

    @classmethod
    def allocate(cls, shape: Shape, budget: Budget, reads: Tensor) -> "Scratch":
        blocks, by_head, lines = shape.scratch // BLOCK, (shape.rows, shape.heads), shape.width * shape.group
        width = round_up(max(constants.draws_for(shape.capacity, budget.selected), 1), 16)
        return cls(
            query=shape.zeros(*by_head, lines, padded_size(shape.head_size), dtype=torch.int8),
            terms=shape.empty(*by_head, 2 + PROBE_PARTS, lines),
            offsets=shape.empty(shape.heads, blocks, lines),
            weights=shape.zeros(shape.heads, shape.scratch, dtype=torch.int16),
            scanned=shape.zeros(*by_head),
            drawn=shape.zeros(*by_head, width),
            log_weights=shape.zeros(*by_head, width, dtype=torch.float32),
            reads=reads,
            width=width,
            blocks=blocks,
            capacity=shape.capacity,
        )

    def for_lines(self, lines: int) -> "Scratch":
        query, terms, offsets = _cut(self.query, 2, lines), _cut(self.terms, 3, lines), _cut(self.offsets, 2, lines)
        return self._replace(query=query, terms=terms, offsets=offsets)


class WorkQueue(NamedTuple):
    """A ragged batch's work items, for each of a layer's three kernels."""

    scan_query: WorkItems
    scan: WorkItems
    attend: WorkItems
    # Attention's split-KV partials. They are too large to leave out of the memory that a server measures at its start.
    outputs: Tensor  # [items * H, lines, E]
    log_sums: Tensor  # [items * H, lines]

    @classmethod
    def allocate(cls, shape: Shape, budget: Budget) -> "WorkQueue":
        scanning = min(shape.rows, shape.scratch // budget.most_read_whole)
        each = 2 + max(PROBE_PARTS, exact_items(budget) + budget.selected // constants.SHORT_DRAWS)
        spread = max(constants.SCAN_ITEMS, constants.WHOLE_ITEMS) // shape.heads
        strata = max(-(-constants.draw_rate(budget.selected) // constants.MOST_DRAWS), 1)  # for each `STRATUM`
        most = scanning * each + strata * (shape.scratch // constants.STRATUM + shape.rows) + spread
        lists = [WorkItems(shape.zeros(most, 4), shape.zeros(1)) for _ in range(3)]
        lines = most * shape.heads, shape.width * shape.group
        size = padded_size(shape.value_size) if shape.key_bits else shape.value_size
        return cls._make((*lists, shape.empty(*lines, size), shape.empty(*lines)))

    def for_lines(self, lines: int) -> "WorkQueue":
        return self._replace(outputs=_cut(self.outputs, 1, lines), log_sums=_cut(self.log_sums, 1, lines))


def _cut(tensor: Tensor, axis: int, size: int) -> Tensor:
    """A contiguous tensor in the same memory, which is shorter along that axis."""
    sizes = torch.Size([*tensor.shape[:axis], size, *tensor.shape[axis + 1 :]])
    return tensor.view(-1)[: sizes.numel()].view(sizes)


class Slots(NamedTuple):
    """What lasts from step to step, as int32 [S]."""

    age: Tensor  # steps since the last slow one
    sketched: Tensor  # so many of the row's first blocks have their sketch


@dataclass(frozen=True)
class SampledStep(Step):
    """A step in which the rows that select are the fast ones.

    A row's tokens share one scan and one draw. Its `batch` ends at the first, so no later one is sketched or drawn.
    """

    fed: Batch  # with all of them
    sketched: Tensor  # [B]: as in `Slots`, before this step
    scratch: Scratch
    queue: WorkQueue | None  # of a ragged batch

    @property
    def most_draws(self) -> int:
        """Of one stratum."""
        return constants.MOST_DRAWS if self.fed.queries is None else constants.MOST_SHARED_DRAWS


def reads_for(budget: Budget, length: int) -> int:
    """The most positions that a fast head of that length reads."""
    return budget.sink + constants.draws_for(length - budget.recent, budget.selected) + budget.recent


def exact_items(budget: Budget) -> int:
    """The work items that read a fast head's sink and recent positions."""
    return min(-(-(budget.sink + budget.recent) // constants.EXACT_POSITIONS), constants.MOST_EXACT_ITEMS)


def widest_step(group: int, head_size: int, dtype: torch.dtype) -> int:
    """The most tokens of a row that can share a sample."""
    return max(min(constants.MOST_LINE_BYTES // (padded_size(head_size) * dtype.itemsize), BLOCK) // group, 1)


def padded_size(head_size: int) -> int:
    return max(64, next_power_of_2(head_size))


def longest_run(head_size: int) -> int:
    """The most blocks that one program weighs."""
    return max(constants.LEAST_RUN, 16384 // padded_size(head_size))


def sketch_parts(head_size: int, dtype: torch.dtype) -> list[tuple[int, torch.dtype]]:
    """A position's elements in each tensor of a `Sketch`, for keys that are read in `dtype`."""
    size = padded_size(head_size)
    return [(size * BITS // 8, torch.int8), (1, torch.int16), (max(1, size // BLOCK), dtype)]


def empty_sketch(keys: Tensor, positions: int, is_checked: bool = False) -> Sketch:
    """A sketch for those keys' rows. Steps compare one that `is_checked` with K, for a cache that others may edit."""
    layout, parts = (*keys.shape[:2], round_up(positions, 16)), sketch_parts(keys.shape[3], keys.dtype)
    codes, scales, centres = (keys.new_empty(*layout, count, dtype=dtype) for count, dtype in parts)
    balance = keys.new_ones(len(keys) if is_checked else 1, keys.shape[1], keys.shape[3], dtype=torch.float32)
    return Sketch(codes, scales, centres, balance, hashes=torch.empty_like(scales) if is_checked else None)


def position_bytes(shape: Shape) -> tuple[int, int]:
    """A position's bytes that a scan reads, and its bytes of K and V."""
    size = padded_size(shape.head_size)
    scanned = size * BITS // 8 + 2 + shape.dtype.itemsize * size // BLOCK
    return scanned, (shape.head_size + shape.value_size) * (shape.stored or shape.dtype).itemsize


@functools.cache
def rotation_for(head_size: int, device: torch.device) -> Tensor:
    """A Hadamard matrix whose rows have signs that look random, and are the same in every process."""
    size = padded_size(head_size)
    rows = [[(-1) ** ((row & column).bit_count() + pow(7, row, 1009)) for column in range(size)] for row in range(size)]
    return torch.tensor(rows, dtype=torch.float16, device="cpu").to(device)
