"""How many tokens to expect of each kind of draft: a prior, corrected by what the last rounds gave."""

import bisect
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from sfi_compile.decode.speculative.costs import Draft
from sfi_compile.decode.speculative.rates import Rate

# A tree's accepted tokens by its width, roughly as in SmolLM3-3B's chat answers.
_TREE = {1: 0.0, 2: 0.25, 4: 0.42, 8: 0.62, 16: 0.85, 32: 1.12, 64: 1.35}
# By the tokens that a row's look-up last matched: the chance that it is still right, and that each further token is.
_LOOK_UPS = {0: (0.0, 0.0), 8: (0.55, 0.87), 32: (0.85, 0.98)}
_PRIOR_ACCEPTANCE = 0.96


class Facts(NamedTuple):
    """What the device says of a row after a round."""

    matched: int  # tokens, by the look-up for the next one
    drafted: int  # its tree's nodes, but for the root
    by_model: int  # so many of those, from the first, came from draft steps
    steps: int  # in which it drafted those


def _prior(kind: int, width: int) -> float:
    first, each = _LOOK_UPS[kind]
    return (1 - first) * _TREE[width] + first * (1 - each ** (width - 1)) / (1 - each)


def _kind_of(matched: int) -> int:
    return (kinds := list(_LOOK_UPS))[bisect.bisect(kinds, matched) - 1]


class Gains:
    def __init__(self) -> None:
        self.acceptance = Rate(_PRIOR_ACCEPTANCE)  # of a draft step's token, if those before it are accepted
        # What trees gave over their prior: in verifications by the look-up, and in draft steps by the width.
        self._trust: dict[int | Draft, Rate] = defaultdict(lambda: Rate(1.0))

    def of_tree(self, matched: int, width: int) -> float:
        return min(_prior(kind := _kind_of(matched), width) * self._trust[kind].value, width - 1)

    def pace(self, draft: Draft) -> float:
        """The tokens that such a step drafts for a row."""
        return min(1 + _TREE[draft.width] * self._trust[draft].value, draft.width)

    def of_chains(self, lengths: np.ndarray) -> np.ndarray:
        rate = self.acceptance.value
        return rate * (1 - rate**lengths) / (1 - rate)

    def fade(self, tokens: int) -> None:
        for rate in (self.acceptance, *self._trust.values()):
            rate.fade(tokens)

    def note_tree(self, matched: int, width: int, accepted: int) -> None:
        self._trust[kind := _kind_of(matched)].note(accepted, _prior(kind, width) - accepted)

    def note_steps(self, draft: Draft, facts: Facts, accepted: int) -> None:
        gained = facts.by_model - facts.steps
        self._trust[draft].note(gained, _TREE[draft.width] * facts.steps - gained)
        self.acceptance.note(min(accepted, facts.by_model), accepted < facts.by_model)
