"""Deals a ragged batch's work out in pieces, once a step.

Elsewhere a grid has room for every row at the capacity. In a server most of those programs would find nothing to do,
so there a grid has a fixed size, and its programs take the pieces in turn. All heads of a row have as many pieces.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sfi_compile.kernels.draw import SHORT_DRAWS, STRATUM
from sfi_compile.kernels.sketch import PROBE_PARTS
from sfi_compile.kernels.step import Policy, Shape

# As timed on an H100: how many pieces of all heads each kernel aims at, and the most programs that it launches.
AIM_PIECES, SCAN_PIECES, WHOLE_PIECES = 396, 1056, 1056
AIM_PROGRAMS, PROGRAMS = 396, 2112
_EXACT_POSITIONS, _MOST_EXACT_PIECES = 160, 32


class Pieces(NamedTuple):
    """One kernel's."""

    table: Tensor  # [pieces, 4]: each one's row, that row's first piece, and how many it has
    total: Tensor  # [1]


class Deal(NamedTuple):
    aim: Pieces
    scan: Pieces
    attend: Pieces
    # Attention's partial results. They are too large to leave out of the memory that a server measures at its start.
    outputs: Tensor  # [pieces * H, G, E]
    log_sums: Tensor  # [pieces * H, G]

    @classmethod
    def allocate(cls, shape: Shape, policy: Policy) -> "Deal":
        scanning = min(shape.slots, shape.scratch // policy.most_read_whole)
        each = 2 + max(PROBE_PARTS, exact_pieces(policy) + policy.selected // SHORT_DRAWS)
        most = scanning * each + shape.scratch // STRATUM + shape.slots + max(SCAN_PIECES, WHOLE_PIECES) // shape.heads
        aim, scan, attend = (
            Pieces(*(torch.zeros(size, dtype=torch.int32, device=shape.device) for size in ((most, 4), 1)))
            for _ in range(3)
        )
        lines = most * shape.heads * policy.draws_in_scan, shape.group
        return cls(aim, scan, attend, shape.empty(*lines, shape.value_size), shape.empty(*lines))


def exact_pieces(policy: Policy) -> int:
    """Of a head that draws: those that read its sink and recent."""
    return min(-(-(policy.sink + policy.recent) // _EXACT_POSITIONS), _MOST_EXACT_PIECES)
