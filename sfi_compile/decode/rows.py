"""What a cache holds of one sequence, and from where a prompt can go on with it.

*Local* state is a window's ring and a recurrent layer's state. Later tokens overwrite it, so a row can go back only to
a *checkpoint*, which is a copy of it.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

_MOST_CHECKPOINTS = 2
_WORTH_A_SEARCH = 128  # positions that a prompt's own row leaves to be fed
_CHECKPOINT_SPACING = 64  # positions that are fed again rather than given a checkpoint of their own


class Checkpoint(NamedTuple):
    length: int
    tensors: tuple[Tensor, ...]  # never written, so rows and caches can share them


@dataclass(frozen=True)
class Row:
    marks: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.int64, device="cpu"))  # as in `Prompt`
    exact_count: int = 0  # of its positions that are the dense model's, with no fast step behind them
    rewinds: bool = True  # its local state, if any, serves every shorter length too
    is_live: bool = True  # that state is the one after its last position
    checkpoints: tuple[Checkpoint, ...] = ()
    regime: int = 0  # of the rotary embedding
    stem: int = 0  # positions that its last call reused, or else that call's prompt
    media_end: int = 0  # after the last position that an image or the like has filled
    shift: int = 0  # what the positions after that are moved by

    def resumable(self, shared: int) -> int:
        """How many of its first `shared` positions a prompt can go on from."""
        if not (self.rewinds or (self.is_live and shared == len(self.marks))):
            shared = max((each.length for each in self.checkpoints if each.length <= shared), default=0)
        return shared if shared >= self.media_end else 0

    def cut_to(self, count: int) -> "Row":
        if not count:
            return Row()
        checkpoints = tuple(each for each in self.checkpoints if each.length <= count)
        is_live = self.is_live and count == len(self.marks)
        exact_count = min(self.exact_count, count)
        return replace(
            self, marks=self.marks[:count], exact_count=exact_count, is_live=is_live, checkpoints=checkpoints
        )

    def extended(self, marks: Tensor, densely: bool, is_live: bool = True) -> "Row":
        is_exact = densely and self.exact_count == len(self.marks)
        return replace(self, marks=marks, exact_count=len(marks) if is_exact else self.exact_count, is_live=is_live)

    def lacks_checkpoint_at(self, length: int) -> bool:
        newest = self.checkpoints[-1].length if self.checkpoints else -_CHECKPOINT_SPACING
        return not self.rewinds and length > 0 and length >= newest + _CHECKPOINT_SPACING

    def with_checkpoint(self, tensors: tuple[Tensor, ...]) -> "Row":
        checkpoints = *self.checkpoints, Checkpoint(len(self.marks), tensors)
        return replace(self, checkpoints=checkpoints[-_MOST_CHECKPOINTS:])


class Match(NamedTuple):
    row: int
    shared: int  # first positions that are alike
    reused: int  # of those, that can be reused


def best_matches(rows: list[Row], prompts: list[Tensor], regime: int, exact: bool) -> list[Match]:
    """For each prompt's marks, the row of which it can reuse most. Its own row comes first."""

    def match(row: int, shared: int) -> Match:
        usable = min(shared, rows[row].exact_count) if exact else shared
        return Match(row, shared, rows[row].resumable(usable) if rows[row].regime == regime else 0)

    if not rows:
        return [Match(0, 0, 0)] * len(prompts)
    matches, held = [], pad_sequence([row.marks for row in rows], batch_first=True)
    for number, marks in enumerate(prompts):
        options = [match(number, common_length(rows[number].marks, marks))] if number < len(rows) else []
        # Rows may differ in their images alone, so then only a row's place tells which is meant.
        if not options or not (rows[number].media_end or len(marks) - options[0].reused < _WORTH_A_SEARCH):
            width = min(held.shape[1], len(marks))
            lengths = _leading(held[:, :width] == marks[:width]).tolist()
            options += [match(other, min(length, len(rows[other].marks))) for other, length in enumerate(lengths)]
        matches.append(max(options, key=lambda each: (each.reused, each.shared)))
    return matches


def common_length(first: Tensor, second: Tensor) -> int:
    most = min(len(first), len(second))
    return int(_leading(first[:most] == second[:most]))


def _leading(flags: Tensor) -> Tensor:
    """How many are true from the start of the last axis."""
    return torch.nn.functional.pad(flags.to(torch.uint8), (0, 1)).argmin(-1)
