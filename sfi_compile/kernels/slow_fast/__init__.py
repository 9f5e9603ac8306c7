"""The kernels and memory of the paper's method: the schedule of slow steps, the Selector's scores, and top-K."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sfi_compile.kernels.common.step import CHUNK, Shape, Step, next_power_of_2

PAPER_SUMS = 5  # of f, r, f·f, f·r and r·r


@dataclass(frozen=True)
class BoundaryTable:
    """A state machine over token ids. The state is odd after a boundary token."""

    token_class: Tensor  # [vocabulary]; ids past the end are of class 0
    next_state: Tensor  # [classes, states]

    def to(self, device: torch.device) -> "BoundaryTable":
        return BoundaryTable(self.token_class.to(device), self.next_state.to(device))


class Trigger(NamedTuple):
    """What makes a row go slow before it is due."""

    tokens: Tensor  # [B]: fed in this step
    table: BoundaryTable
    min_interval: int
    on_boundary: bool  # otherwise on the first token after one


class Slots(NamedTuple):
    """The schedule's state, as int32 [S]. All heads and layers of a row go slow together."""

    age: Tensor  # steps since the last slow one
    boundary: Tensor  # the state of the boundary table
    recent_start: Tensor  # the first recent logical position, as of the last slow step


@dataclass(frozen=True)
class SlowFastStep(Step):
    """A step in which the rows that select are the slow ones, if the scratch has room for them."""

    recent_starts: Tensor  # [B]: as in `Subset`


class Ranking(NamedTuple):
    """The Selector's scratch, by candidate."""

    scores: Tensor  # [H, N]
    terms: Tensor  # [H, 2, N]: what one scoring kernel hands to the next, then top-K's shortlist
    totals: Tensor  # [B, H, G + PAPER_SUMS, chunks]

    @classmethod
    def allocate(cls, shape: Shape) -> "Ranking":
        # A power of two, and the same for all usual lengths, so that another length compiles no kernel.
        chunks = max(128, next_power_of_2(math.ceil(shape.capacity / CHUNK)))
        totals = shape.empty(shape.slots, shape.heads, shape.group + PAPER_SUMS, chunks)
        return cls(shape.empty(shape.heads, shape.scratch), shape.empty(shape.heads, 2, shape.scratch), totals)
