"""What a cache holds of one sequence, and from where a prompt can go on with it.

*Local* state is a window's ring and a recurrent layer's state. Later tokens overwrite it, so a row can go back only to
a *checkpoint*, which is a copy of it.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sfi_compile.kernels.common.step import BLOCK

_WORTH_A_SEARCH = 128  # positions that a prompt's own row leaves to be fed
_CHECKPOINT_SPACING = 64  # positions that are fed again rather than given a checkpoint of their own


class Checkpoint(NamedTuple):
    length: int
    tensors: tuple[Tensor, ...]  # never written, so rows and caches can share them


@dataclass(frozen=True)
class Row:
    """What one row of a cache holds. Its `token_keys` are as in `Prompt`."""

    token_keys: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.int64, device="cpu"))
    exact_count: int = 0  # of its positions that are the dense model's, with nothing sampled behind them
    sketched: int = 0  # of its first blocks, in whichever sketch the cache has
    rewinds: bool = True  # its local state, if any, serves every shorter length too
    is_live: bool = True  # that state is the one after its last position
    checkpoints: tuple[Checkpoint, ...] = ()
    regime: int = 0  # of the rotary embedding
    stem: int = 0  # positions that its last call reused, or else that call's prompt
    media_end: int = 0  # after the last position that an image or the like has filled
    shift: int = 0  # what the positions after that are moved by
    # Near the end of the last prompt that started afresh or went far back. A chat template that drops thoughts at each
    # user's turn will go back to there, however many tool calls follow.
    turn: int = 0

    @property
    def length(self) -> int:
        return len(self.token_keys)

    def resumable(self, shared: int) -> int:
        """How many of its first `shared` positions a prompt can go on from."""
        if not (self.rewinds or (self.is_live and shared == self.length)):
            shared = max((each.length for each in self.checkpoints if each.length <= shared), default=0)
        return shared if shared >= self.media_end else 0

    def goes_far_back(self, shared: int) -> bool:
        return bool(self.checkpoints) and shared < self.checkpoints[-1].length

    def cut_to(self, count: int) -> "Row":
        if not count:
            return Row()
        return replace(
            self,
            token_keys=self.token_keys[:count],
            exact_count=min(self.exact_count, count),
            sketched=min(self.sketched, count // BLOCK),
            is_live=self.is_live and count == self.length,
            checkpoints=tuple(each for each in self.checkpoints if each.length <= count),
        )

    def extended(self, token_keys: Tensor, densely: bool) -> "Row":
        is_exact = densely and self.exact_count == self.length
        exact_count = len(token_keys) if is_exact else self.exact_count
        return replace(self, token_keys=token_keys, exact_count=exact_count, is_live=True)

    def lacks_checkpoint_at(self, length: int) -> bool:
        newest = self.checkpoints[-1].length if self.checkpoints else -_CHECKPOINT_SPACING
        return not self.rewinds and length > 0 and length >= newest + _CHECKPOINT_SPACING

    def with_checkpoint(self, tensors: tuple[Tensor, ...]) -> "Row":
        """The row with a new one. It keeps the first (after a document, say), the turn's, and the newest two."""
        checkpoints = *self.checkpoints, Checkpoint(self.length, tensors)
        lengths = [each.length for each in checkpoints]
        kept = {lengths[0], max((each for each in lengths if each <= self.turn), default=0), *lengths[-2:]}
        return replace(self, checkpoints=tuple(each for each in checkpoints if each.length in kept))


class Match(NamedTuple):
    row: int
    shared: int  # first positions that are alike
    reused: int  # of those, that can be reused


def best_matches(rows: Sequence[Row], shared: np.ndarray, lengths: list[int], regime: int, exact: bool) -> list[Match]:
    """The row of which each prompt, of those `lengths`, can reuse most. Its own row comes first."""

    def match(prompt: int, row: int) -> Match:
        count = int(shared[prompt, row])
        usable = min(count, rows[row].exact_count) if exact else count
        return Match(row, count, rows[row].resumable(usable) if rows[row].regime == regime else 0)

    if not rows:
        return [Match(0, 0, 0)] * len(lengths)
    matches = []
    for number, length in enumerate(lengths):
        best = match(number, number % len(rows))
        is_enough = number < len(rows) and best.reused > 0 and length - best.reused < _WORTH_A_SEARCH
        for row in () if is_enough else np.argsort(-shared[number], kind="stable").tolist():
            if shared[number, row] <= best.reused:
                break
            best = max(best, match(number, row), key=lambda each: (each.reused, each.shared))
        matches.append(best)
    return matches


def common_lengths(prompts: list[Tensor], rows: list[Tensor]) -> np.ndarray:
    """The shared prefixes' lengths, [prompts, rows]. Once sorted, two share the least that neighbours between do."""
    if not rows:
        return np.zeros((len(prompts), 0), dtype=np.int64)
    token_keys = [*prompts, *rows]
    order = sorted(range(len(token_keys)), key=lambda number: token_keys[number].numpy().tobytes())
    steps = np.array([common_length(token_keys[one], token_keys[other]) for one, other in itertools.pairwise(order)])
    places, shared = np.argsort(order), []
    for place in places[: len(prompts)]:
        before, after = np.minimum.accumulate(steps[:place][::-1])[::-1], np.minimum.accumulate(steps[place:])
        shared.append(np.concatenate([before, [0], after])[places[len(prompts) :]])
    return np.stack(shared)


def common_length(first: Tensor, second: Tensor) -> int:
    most = min(len(first), len(second))
    return int(np.append(first.numpy()[:most] != second.numpy()[:most], True).argmax())
