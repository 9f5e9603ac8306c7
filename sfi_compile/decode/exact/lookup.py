"""Drafts at no model cost: what followed a row's last few tokens where they occurred before."""

import sys
from dataclasses import dataclass

import numpy as np

from sfi_compile.decode.exact.rates import Rate

# Tokens that match, and how often the next one then does too, until that is measured.
_PRIORS = {2: 0.25, 4: 0.5, 8: 0.65, 16: 0.8, 32: 0.9}


@dataclass(frozen=True)
class Proposal:
    tokens: list[int]
    chances: list[float]  # of each being accepted, if those before it are


class LookUp:
    """Proposals are scored against what the model goes on to write, so their rates are known without verifying any."""

    def __init__(self, prompts: list[list[int]]) -> None:
        self._tokens = [list(prompt) for prompt in prompts]
        self._texts = [_as_text(prompt) for prompt in prompts]
        self._rates = {matched: Rate(prior) for matched, prior in _PRIORS.items()}
        self._matches: dict[int, tuple[int, int]] = {}  # row → where its proposal comes from, and how much matches

    def propose(self, row: int, most: int) -> Proposal:
        tokens, text = self._tokens[row], self._texts[row]
        source, matched = len(text) - 1, 0
        # A longer match cannot be more recent than a shorter one.
        for length in _PRIORS:
            if (found := text.rfind(text[-length:], 0, source)) < 0:
                break
            source, matched = found + length, length
        if not matched:
            self._matches.pop(row, None)
            return Proposal([], [])
        self._matches[row] = source, matched
        # What runs into the row's end goes round again, as the text itself would.
        proposed = [tokens[source + step % (len(tokens) - source)] for step in range(most)]
        return Proposal(proposed, [self._rate(matched + step).value for step in range(most)])

    def extend(self, row: int, new_tokens: list[int]) -> None:
        tokens = self._tokens[row]
        self._texts[row] += _as_text(new_tokens)
        for token in new_tokens:
            if row in self._matches:
                source, matched = self._matches.pop(row)
                is_right = tokens[source] == token
                (rate := self._rate(matched)).fade(1)
                rate.note(is_right, not is_right)
                if is_right:
                    self._matches[row] = source + 1, matched + 1
            tokens.append(token)

    def _rate(self, matched: int) -> Rate:
        return self._rates[min(1 << (matched.bit_length() - 1), max(_PRIORS))]


def _as_text(tokens: list[int]) -> str:
    """One character a token, for the sake of `str.rfind`."""
    return (np.array(tokens) % sys.maxunicode).astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")
