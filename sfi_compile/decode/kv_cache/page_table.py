"""Where each row's positions are in the K and V of the layers that see them all.

Rows of about one length lie side by side, which the kernels read fastest. Otherwise they are in pages: a row has only
those that it needs, and rows that start alike share theirs.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from sfi_compile.kernels.common.step import BLOCK

PAGE = BLOCK
_LEAST_BUCKET = 512
_BUCKETS_PER_DOUBLING = 8
_WORTH_PAGES = 7 / 8  # of the memory of rows side by side
Kept = list[tuple[int, int]]  # for each new row: an old row, and how many of its first positions
Copier = Callable[[Tensor, Tensor], Tensor]  # copies pages from the first into the second, and returns that


def bucket(length: int) -> int:
    """The capacity for a length. Near ones share it, so that calls share graphs, and a conversation has room."""
    step = max(_LEAST_BUCKET, (1 << (length.bit_length() - 1)) // _BUCKETS_PER_DOUBLING)
    return math.ceil(length / step) * step


@dataclass(frozen=True)
class PageTable:
    entries: Tensor  # [rows, capacity / PAGE], on the CPU: each row's pages. Side by side, they are numbered in order.
    pages: int
    is_paged: bool

    @classmethod
    def side_by_side(cls, rows: int, capacity: int) -> "PageTable":
        pages = rows * capacity // PAGE
        return cls(torch.arange(pages, device="cpu").view(rows, capacity // PAGE), pages, False)

    def successor(self, kept: Kept, needs: list[int], in_pages: bool = False) -> "PageTable":
        """The table for new rows, of which each starts with what is `kept` and `needs` room for so many positions."""
        whole = [self.entries[row, : count // PAGE] if count else self.entries.new_zeros(0) for row, count in kept]
        shared, numbers = torch.cat(whole).unique(return_inverse=True)
        counts, capacity = [math.ceil(need / PAGE) for need in needs], bucket(max(*needs, 1))
        pages = len(shared) + sum(counts) - len(numbers)
        if not in_pages and pages >= _WORTH_PAGES * len(needs) * max(counts):
            return PageTable.side_by_side(len(needs), capacity)
        table, free = self.entries.new_zeros(len(needs), capacity // PAGE), len(shared)
        for row, inherited, count in zip(table, numbers.split([len(each) for each in whole]), counts, strict=True):
            own = torch.arange(free, free + count - len(inherited), device="cpu")
            row[:count], free = torch.cat([inherited, own]), free + len(own)
        return PageTable(table, pages, True)

    @property
    def capacity(self) -> int:
        return self.entries.shape[1] * PAGE

    def shape(self, heads: int, size: int) -> tuple[int, ...]:
        return (self.pages, heads, PAGE, size) if self.is_paged else (len(self.entries), heads, self.capacity, size)

    def locate(self, rows: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Indices along a tensor's first and third axes."""
        return (self.entries[rows, positions // PAGE], positions % PAGE) if self.is_paged else (rows, positions)

    def copiers(self, new: "PageTable", kept: Kept) -> tuple[Copier, Copier]:
        """The functions that copy the `kept` pages from a tensor under this table to one under `new`, and back."""
        sources = self.entries.new_full((new.pages,), -1)
        for (old, count), pages in zip(kept, new.entries, strict=True):
            if count:
                sources[pages[: math.ceil(count / PAGE)]] = self.entries[old, : math.ceil(count / PAGE)]
        targets = (sources >= 0).nonzero()[:, 0]
        here, there = self._index(sources[targets]), new._index(targets)

        def copy(read: tuple, written: tuple, source: Tensor, target: Tensor) -> Tensor:
            if len(targets):
                target.unflatten(2, (-1, PAGE))[written] = source.unflatten(2, (-1, PAGE))[read].to(target.device)
            return target

        return partial(copy, here, there), partial(copy, there, here)

    def _index(self, pages: Tensor) -> tuple[Tensor, slice, Tensor]:
        in_a_block = 1 if self.is_paged else max(self.entries.shape[1], 1)
        return pages // in_a_block, slice(None), pages % in_a_block
