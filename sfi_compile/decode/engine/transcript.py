"""The new tokens on the host. Rows get theirs at their own pace, and a column goes out once all have reached it."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sfi_compile.decode.engine.sampling import NO_TOKEN, NoChances
from sfi_compile.decode.settings import Settings


class Taken(NamedTuple):
    """What one row got from a round."""

    number: int  # of tokens
    accepted: int  # of its drafts, though an end may cut them short
    tokens: list[int]


class Progress(NamedTuple):
    """A copy of the transcript's own."""

    lengths: list[int]
    left: list[int]


class Column(NamedTuple):
    tokens: Tensor  # [B], on the CPU; padding for a row that has ended
    logits: Tensor | None
    logprobs: tuple[float, ...]  # of the tokens, if they are asked for; otherwise 0, as for padding
    slow_share: float  # in exact mode, of the tokens that were not drafted


class Transcript:
    def __init__(self, prompt_lengths: list[int], settings: Settings) -> None:
        self._settings, self.left = settings, settings.limits(len(prompt_lengths))  # 0 once a row has ended
        # The positions that each row's next dense step reads; 0 once it has ended.
        self.lengths = [length * (left > 0) for length, left in zip(prompt_lengths, self.left, strict=True)]
        self.given_out: list[list[int]] = [[] for _ in prompt_lengths]
        self.have_ended = [False] * len(prompt_lengths)  # by a token or a criterion
        self._waiting: list[deque[tuple[int, Any, float, float]]] = [deque() for _ in prompt_lengths]
        self._overrun: set[int] = set()

    @property
    def progress(self) -> Progress:
        return Progress(list(self.lengths), list(self.left))

    def is_level(self, row: int) -> bool:
        """Whether the device has not fed the row past what has been given out."""
        return row not in self._overrun and not self._waiting[row]

    def taken_from(self, results: list[list[int]]) -> list[Taken]:
        """What each row gets of an `Outcome`'s results."""
        taken, ends = [], self._settings.eos_token_ids
        for row, tokens in enumerate(results):
            accepted = tokens[-1] if len(tokens) > 1 else 0
            tokens = tokens[: min(accepted + 1, self.left[row])]
            tokens = tokens[: next((place + 1 for place, token in enumerate(tokens) if token in ends), None)]
            if NO_TOKEN in tokens:
                raise NoChances(row, self._settings)
            taken.append(Taken(len(tokens), accepted, tokens))
        return taken

    def add(self, taken: list[Taken], logits: Tensor | None, logprobs: list[Any] | None, slow_share: float) -> None:
        for row, (count, accepted, tokens) in enumerate(taken):
            for place, token in enumerate(tokens):
                own = None if logits is None else logits[row, place], logprobs[row][place] if logprobs else 0.0
                self._waiting[row].append((token, *own, slow_share * (place >= accepted)))
            if 0 < count <= accepted:
                self._overrun.add(row)
            self.have_ended[row] |= count > 0 and tokens[-1] in self._settings.eos_token_ids
            self.left[row] = 0 if not count or self.have_ended[row] else self.left[row] - count
            self.lengths[row] = self.lengths[row] + count if self.left[row] else 0

    def new_columns(self, stopped_by: Callable[[Tensor], list[int]], is_ahead: bool) -> Iterator[Column]:
        """The whole columns. `stopped_by` names the rows that one ends, and `is_ahead` says later steps are queued."""
        while any(self._waiting) and all(row or not left for row, left in zip(self._waiting, self.left, strict=True)):
            _, any_logits, _, share = next(row[0] for row in self._waiting if row)
            for row, given_out in zip(self._waiting, self.given_out, strict=True):
                given_out += [row[0][0]] if row else []
            padding = self._settings.pad_token_id or 0, any_logits, 0.0, share
            entries = [row.popleft() if row else padding for row in self._waiting]
            tokens, logits, logprobs, shares = zip(*entries, strict=True)
            stacked = None if any_logits is None else torch.stack(logits)
            column = Column(torch.tensor(tokens, device="cpu"), stacked, logprobs, sum(shares) / len(shares))
            for number in stopped_by(column.tokens):
                if self._waiting[number] or (is_ahead and self.left[number]):
                    self._overrun.add(number)
                self._waiting[number].clear()
                self.left[number], self.lengths[number], self.have_ended[number] = 0, 0, True
            yield column
