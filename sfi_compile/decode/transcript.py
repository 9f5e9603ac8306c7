"""The new tokens on the host. Rows get theirs at their own pace, and a column goes out once all have reached it."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sfi_compile.decode.sampling import NO_TOKEN, NoChances
from sfi_compile.decode.settings import Settings


class Taken(NamedTuple):
    """What one row got from a round."""

    number: int  # of tokens
    accepted: int  # of its drafts, though an end may cut them short
    tokens: list[int]


class Column(NamedTuple):
    tokens: Tensor  # [B], on the CPU; padding for a row that has ended
    logits: Tensor | None
    slow_share: float  # in exact mode, of the tokens that were not drafted


class Transcript:
    def __init__(self, prompt_lengths: list[int], settings: Settings) -> None:
        self._settings = settings
        self.lengths = list(prompt_lengths)  # the positions that each row's next dense step reads; 0 once it has ended
        self.left = [settings.max_new_tokens] * len(prompt_lengths)  # 0 once a row has ended
        self._waiting: list[deque[tuple[int, Any, float]]] = [deque() for _ in prompt_lengths]

    def taken_from(self, results: list[list[int]]) -> list[Taken]:
        """Of an `Outcome`'s results."""
        taken, ends = [], self._settings.eos_token_ids
        for row, tokens in enumerate(results):
            accepted = tokens[-1] if len(tokens) > 1 else 0
            tokens = tokens[: min(accepted + 1, self.left[row])]
            tokens = tokens[: next((place + 1 for place, token in enumerate(tokens) if token in ends), None)]
            if NO_TOKEN in tokens:
                raise NoChances(row, self._settings)
            taken.append(Taken(len(tokens), accepted, tokens))
        return taken

    def add(self, taken: list[Taken], logits: Tensor | None, slow_share: float) -> None:
        for row, (count, accepted, tokens) in enumerate(taken):
            for place, token in enumerate(tokens):
                self._waiting[row].append(
                    (token, None if logits is None else logits[row, place], slow_share * (place >= accepted))
                )
            self.left[row] = 0 if not count or tokens[-1] in self._settings.eos_token_ids else self.left[row] - count
            self.lengths[row] = self.lengths[row] + count if self.left[row] else 0

    def new_columns(self) -> Iterator[Column]:
        running = [len(row) for row, left in zip(self._waiting, self.left, strict=True) if left]
        for _ in range(min(running, default=max(map(len, self._waiting)))):
            _, any_logits, share = next(row[0] for row in self._waiting if row)
            padding = self._settings.pad_token_id or 0, any_logits, share
            tokens, logits, shares = zip(*(row.popleft() if row else padding for row in self._waiting), strict=True)
            stacked = None if any_logits is None else torch.stack(logits)
            yield Column(torch.tensor(tokens, device="cpu"), stacked, sum(shares) / len(shares))
