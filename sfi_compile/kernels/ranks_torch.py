"""Ranks, positions and candidates, for the PyTorch twins."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sfi_compile.kernels.buffers import Heads, Policy, Rows


def valid_count(rows: Rows, row: int) -> int:
    return int(rows.spans[row, 1])


def positions_of(rows: Rows, row: int, ranks: Tensor) -> Tensor:
    first, count, end = rows.spans[row].tolist()
    return first + ranks if end - first == count else rows.positions[row, ranks].long()


def positions_from(rows: Rows, row: int, start_rank: int) -> slice | Tensor:
    """An index for the valid positions from a rank on: a slice where possible, as that copies nothing."""
    first, count, end = rows.spans[row].tolist()
    return slice(first + start_rank, end) if end - first == count else rows.positions[row, start_rank:count].long()


def candidate_ranks(rows: Rows, row: int, policy: Policy) -> slice:
    """Sink ends where these start, and recent starts where they stop."""
    recent_start = max(valid_count(rows, row) - policy.recent, 0)
    return slice(min(policy.sink, recent_start), recent_start)


def kept_count(heads: Heads, row: int, head: int, policy: Policy) -> int:
    return min(int(heads.recent_start[row, head]), policy.sink + policy.selected)


def fast_subset(rows: Rows, heads: Heads, row: int, head: int, policy: Policy) -> tuple[Tensor, slice | Tensor]:
    """The kept positions and the recent ones. A head that leaves none out takes all for recent, and has no list."""
    start = int(heads.recent_start[row, head])
    if start <= policy.sink + policy.selected and policy.far_limit is None:
        return heads.kept[row, head, :0], positions_from(rows, row, 0)
    return heads.kept[row, head, : kept_count(heads, row, head, policy)], positions_from(rows, row, start)


def heads_where(flags: Tensor) -> Iterator[tuple[int, int]]:
    return ((row, head) for row, head in torch.nonzero(flags).tolist())
