"""How the twins work on many heads at once. Heads whose rows have one length need no padding, so they go together."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sfi_compile.kernels.step import BLOCK, Step

_MOST_POSITIONS = 2**17  # of a cohort's heads together, which bounds the scratch


class Cohort(NamedTuple):
    """Its n heads, as tensors [n]."""

    rows: Tensor
    slots: Tensor
    heads: Tensor
    offsets: Tensor
    length: int
    candidates: slice

    def only(self, flags: Tensor) -> "Cohort":
        rows, slots, heads, offsets = (each[flags] for each in (self.rows, self.slots, self.heads, self.offsets))
        return Cohort(rows, slots, heads, offsets, self.length, self.candidates)

    def part_of(self, scratch: Tensor, places: slice) -> Tensor:
        """[n, ..., places] from [H, ..., N]."""
        return _by_start(scratch, places)[self.heads, self.offsets]

    def put(self, scratch: Tensor, values: Tensor, start: int = 0) -> None:
        _by_start(scratch, slice(start, start + values.shape[-1]))[self.heads, self.offsets] = values.to(scratch.dtype)


def cohorts_of(step: Step, flags: Tensor | None = None, apart: Tensor | None = None) -> Iterator[Cohort]:
    """Of the slow heads, or those that `flags` [B, H] names. Heads that differ in `apart` [S, H] are kept so."""
    rows, heads = (step.slow if flags is None else flags).nonzero(as_tuple=True)
    if not len(rows):
        return
    lengths, slots = step.batch.lengths[rows], step.batch.slots[rows].long()
    keys = lengths if apart is None else lengths.long() << 32 | apart[slots, heads]
    members = torch.stack([rows, slots, heads, step.offsets[rows]])
    for key in keys.unique().tolist():
        own = members[:, keys == key]
        length, candidates = key if apart is None else key >> 32, step.candidates(int(own[0, 0]))
        for rows, slots, heads, offsets in own.split(max(_MOST_POSITIONS // length, 1), 1):
            yield Cohort(rows, slots, heads, offsets, length, candidates)


def _by_start(scratch: Tensor, places: slice) -> Tensor:
    """A view [H, blocks, ..., places] of those places after each block's start."""
    return scratch.unfold(-1, places.stop, BLOCK)[..., places].movedim(-2, 1)
