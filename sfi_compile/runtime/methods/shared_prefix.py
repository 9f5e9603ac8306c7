"""Dense attention in which rows that share a prefix read it together."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sfi_compile.kernels.attention import Attention, Segments
from sfi_compile.kernels.common.step import Batch, Step
from sfi_compile.runtime.methods import INT32_SAFE, Method


class Group(NamedTuple):
    """Rows whose first positions hold the same K and V."""

    rows: list[int]
    length: int  # a multiple of `BLOCK`


class SharedPrefix(Method):
    """The method for a batch whose rows keep their order, and have one token a step and no padding."""

    def share(self, groups: Sequence[Group]) -> None:
        """Takes the groups. Later ones must be as many, and their largest as large, since graphs hold the tables."""
        rows, most = self.shape.rows, max(len(each.rows) for each in groups)
        readers = [[row] for row in range(rows)] + [each.rows for each in groups]
        starts, seats = [0] * len(readers), [-1] * rows
        for number, group in enumerate(groups, rows):
            for place, row in enumerate(group.rows):
                starts[row], seats[row] = group.length, number * most + place
        limits = [INT32_SAFE] * rows + [each.length for each in groups]
        padded = [each + each[:1] * (most - len(each)) for each in readers]
        lists = padded, [*map(len, readers)], starts, limits, seats, limits
        tables = [torch.tensor(each, dtype=torch.int32, device="cpu") for each in lists]
        self.lasting = self.lasting or [self.shape.zeros(*each.shape) for each in tables]
        for own, table in zip(self.lasting, tables, strict=True):
            own.copy_(table)
        self._segments, self._limits = Segments(*self.lasting[:-1]), self.lasting[-1]

    def open(self, batch: Batch) -> None:
        self.step, segments = Step(*self._step_fields(batch)), self._segments
        torch.minimum(batch.lengths[segments.rows].amax(1), self._limits, out=segments.ends)
        self.step.reads.zero_().index_add_(0, segments.rows[:, 0], (segments.ends - segments.starts).clamp_(min=0))

    def attend(self, layer: int, attention: Attention, is_counted: bool = True) -> Tensor:
        self.kernels.store_kv(attention, self.step.batch)
        return self.kernels.attend_shared(attention, self._segments)
