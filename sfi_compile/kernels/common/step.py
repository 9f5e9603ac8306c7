"""What kernels know of a step: its rows, its budget, and the shape that its memory is made for.

Shapes: L layers, B rows, S slots, H KV heads, G query heads a KV head, W tokens a row, D and E the sizes of a key and a
value, and N positions of scratch, which all rows share.

A head's *lines* are its queries, token by token: W · G of them.

A *logical position* counts a row's valid positions from 0, so it skips padding. Kernels work in these, and turn one
into a position only to reach K and V. That way they never read a masked or unwritten position, and need no mask.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 128  # positions; a row's part of the scratch is a whole number of these
CHUNK = 2048  # positions; so is a long capacity


class Batch(NamedTuple):
    """The rows of one step, in any order. Each tensor is [B], and int32 but for the tokens."""

    slots: Tensor  # where the row's state is; no two rows with a length may share one
    lengths: Tensor  # valid positions, this step's included. With 0, the row reads nothing and leaves its slot alone.
    tokens: Tensor | None = None  # fed in this step, if the trigger is to see them
    is_new: Tensor | None = None  # the slot's state is not this row's
    is_slow: Tensor | None = None  # the row must read everything in this step
    queries: Tensor | None = None  # how many of a row's W tokens are real, if W is above 1
    firsts: Tensor | None = None  # the first valid position, if not 0; -1 for a row with holes
    positions: Tensor | None = None  # [B, width]: logical position → position, filled for the rows with holes
    width: int = 0
    oldest: Tensor | None = None  # [B, W]: the first logical position that each token sees, if not 0
    # [B, W], int64, if a row's tokens form a tree: bit i says that a token sees the i-th, which is no later one.
    ancestors: Tensor | None = None

    def positions_of(self, row: int, logical: Tensor) -> Tensor:
        """The positions of one row's logical ones, for the references."""
        first = 0 if self.firsts is None else int(self.firsts[row])
        return self.positions[row, logical] if self.positions is not None and first < 0 else first + logical


@dataclass(frozen=True)
class Shape:
    """The sizes of a group of layers, and of the largest batch that they are to serve."""

    layers: int
    slots: int
    heads: int
    group: int
    head_size: int
    value_size: int
    capacity: int  # no row is longer; see `capacity_for`
    scratch: int  # N: no step's rows are longer together, each rounded up to `BLOCK`
    dtype: torch.dtype  # of K and V once they are read
    device: torch.device
    stored: torch.dtype | None = None  # of K and V in the cache, if it is another
    key_bits: int | None = None  # if the cache holds codes
    is_ragged: bool = False  # a step may have many rows that are far shorter than the capacity
    width: int = 1  # the most tokens of a row that share a sample
    most_rows: int | None = None  # of a step, if fewer than the slots

    @property
    def rows(self) -> int:
        return self.most_rows or self.slots

    def empty(self, *size: int) -> Tensor:
        return torch.empty(size, dtype=torch.float32, device=self.device)

    def zeros(self, *size: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.zeros(size, dtype=dtype, device=self.device)


@dataclass(frozen=True)
class Budget:
    """How much a fast step reads, and how long a row goes without a slow one. Sums of these fit in 32 bits."""

    sink: int
    recent: int
    selected: int
    tolerance: float
    max_interval: int
    most_read_whole: int  # a row up to this length leaves nothing out

    @property
    def most_kept(self) -> int:
        return self.sink + self.selected

    @property
    def size(self) -> int:
        return self.most_kept + self.recent


@dataclass(frozen=True)
class Step:
    """An open step. Its tensors are int32 [B], and a method's first kernel fills them for all layers."""

    batch: Batch
    budget: Budget
    shape: Shape
    slow: Tensor  # the row's step is a slow one, which reads everything
    selects: Tensor  # the row chooses positions in this step, by a scan or by the Selector
    offsets: Tensor  # the block at which its part of the scratch starts
    reads: Tensor  # the positions that each of its heads reads

    @property
    def head_count(self) -> int:
        """The number of KV heads in all rows of one layer."""
        return len(self.reads) * self.shape.heads

    def selecting_rows(self) -> list[int]:
        return self.selects.nonzero()[:, 0].tolist()

    def candidates(self, row: int) -> slice:
        """The logical positions between a row's sink and its recent ones."""
        recent_start = max(int(self.batch.lengths[row]) - self.budget.recent, 0)
        return slice(min(self.budget.sink, recent_start), recent_start)

    def part_of(self, scratch: Tensor, row: int) -> Tensor:
        start = int(self.offsets[row]) * BLOCK
        return scratch[..., start : start + int(self.batch.lengths[row])]


class WorkItems(NamedTuple):
    """One kernel's work queue, for a ragged batch. All heads of a row have as many items.

    Elsewhere a grid has room for every row at the capacity. In a server most of those programs would find nothing to
    do, so there a grid has a fixed size, and its programs take the items in turn.
    """

    table: Tensor  # [items, 4]: each one's row, that row's first item, and how many it has
    total: Tensor  # [1]


def capacity_for(length: int) -> int:
    """That length in whole chunks, or in one short chunk."""
    return max(BLOCK, next_power_of_2(length)) if length <= CHUNK else round_up(length, CHUNK)


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()
