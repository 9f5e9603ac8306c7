"""Drafts at no model cost: what followed a row's last few tokens where they occurred before."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from sfi_compile.decode.speculative.rates import Rate
from sfi_compile.kernels.attention import MOST_QUERIES

# Tokens that match, and how often the next one then does too, until that is measured.
_PRIORS = {2: 0.25, 4: 0.5, 8: 0.65, 16: 0.8, 32: 0.9}
_LONGEST = MOST_QUERIES - 1
# For a match of each length, the number of its rate.
_CLASSES = np.searchsorted(list(_PRIORS), np.arange(max(_PRIORS) + _LONGEST), side="right") - 1


class Proposal(NamedTuple):
    tokens: list[int]
    chances: list[float]  # that each stands, if those before it do


NOTHING = Proposal([], [])


class LookUp:
    """Proposes drafts, and scores them against what the model goes on to write, so that rates need no verifying."""

    def __init__(self, prompts: Sequence[Tensor | list[int]]) -> None:
        self._texts = [_as_text(prompt) for prompt in prompts]
        self._rates = [Rate(prior) for prior in _PRIORS.values()]
        self._matches: dict[int, tuple[int, int]] = {}  # row → where its proposal comes from, and how much matches

    def propose(self, row: int, drafted: Sequence[int] = ()) -> Proposal:
        """What would follow the row, and any `drafted` tokens."""
        text = self._texts[row] + _as_text(drafted) if drafted else self._texts[row]
        source, matched = len(text) - 1, 0
        # A longer match cannot be more recent than a shorter one.
        for length in _PRIORS:
            if (found := text.rfind(text[-length:], 0, source)) < 0:
                break
            source, matched = found + length, length
        self._matches.pop(row, None)
        if not matched:
            return NOTHING
        if not drafted:
            self._matches[row] = source, matched
        # What runs into the row's end goes round again, as the text itself would.
        following = text[source : source + _LONGEST]
        proposed = [*map(ord, (following * -(-_LONGEST // len(following)))[:_LONGEST])]
        chances = np.array([rate.value for rate in self._rates])[_CLASSES[matched : matched + _LONGEST]]
        return Proposal(proposed, chances.tolist())

    def extend(self, row: int, new_tokens: list[int]) -> None:
        self._texts[row] += (new := _as_text(new_tokens))
        for token in new:
            if row not in self._matches:
                break
            source, matched = self._matches.pop(row)
            is_right = self._texts[row][source] == token
            (rate := self._rates[_CLASSES[min(matched, max(_PRIORS))]]).fade(1)
            rate.note(is_right, not is_right)
            if is_right:
                self._matches[row] = source + 1, matched + 1


def _as_text(tokens: Tensor | Sequence[int]) -> str:
    """A text of one character a token, for `str.rfind`. An id past the last becomes a smaller, and a wrong draft."""
    return (np.asarray(tokens) % sys.maxunicode).astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")
