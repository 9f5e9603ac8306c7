"""Drafts at no model cost: the tokens that the model found likely after the same few tokens, in earlier passes."""

from collections.abc import Iterable
from operator import itemgetter

import torch
from torch import Tensor

Context = tuple[int, ...]  # the last tokens, up to `CONTEXT`
Chances = dict[int, float]  # by token

CONTEXT = 3
_LIKELY = 8  # tokens that a pass gives for each place
_KEPT = 12  # tokens for each context
_GROUPS = 256
# By the tokens of a context: the share of the chance that it takes before shorter ones, and the weight of new logits.
_TRUST = (0.3, 0.6, 0.5, 0.55)
_FRESH = (0.03, 0.3, 0.5, 0.6)
_WARM = 2048  # contexts
_MOST_CONTEXTS = 2**16


def likely_tokens(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The likeliest tokens [B, W, N] after each place, and their chances, both roughly.

    Only the best of each group of tokens takes part, since a true top-k of the vocabulary would cost far more.
    """
    groups = min(_GROUPS, logits.shape[2])
    best, places = logits[..., : logits.shape[2] // groups * groups].unflatten(2, (-1, groups)).max(2)
    chances, chosen = best.softmax(2, dtype=torch.float32).topk(min(_LIKELY, groups), sorted=False)
    return chosen.add(places.gather(2, chosen), alpha=groups), chances.nan_to_num_(0)


class Recycled:
    """A running mean of the model's chances after each context. An entry is only replaced, so threads may share it."""

    def __init__(self) -> None:
        self._table: dict[Context, Chances] = {}

    @property
    def coldness(self) -> float:
        """How much it has yet to learn, from 1 to 0."""
        return max(1 - len(self._table) / _WARM, 0)

    def learn(self, places: Iterable[tuple[Context, list[int], list[float]]]) -> None:
        if len(table := self._table) > _MOST_CONTEXTS:
            shortest = sorted(table.copy().items(), key=lambda entry: len(entry[0]))
            table = self._table = dict(shortest[: _MOST_CONTEXTS // 2])
        for context, tokens, chances in places:
            new = dict(zip(tokens, chances, strict=True))
            for length in range(len(context) + 1):
                old = table.get(key := context[len(context) - length :])
                table[key] = new if old is None else _blended(old, new, _FRESH[length])

    def add_chances(self, context: Context, chances: Chances, share: float) -> None:
        """Shares out `share` among the tokens that may follow. Longer contexts take theirs first."""
        for length in range(len(context), -1, -1):
            if (known := self._table.get(context[len(context) - length :])) is not None:
                weight = share * _TRUST[length]
                share -= weight
                for token, chance in known.items():
                    chances[token] = chances.get(token, 0.0) + weight * chance


def _blended(old: Chances, new: Chances, weight: float) -> Chances:
    mean = {token: chance * (1 - weight) for token, chance in old.items()}
    for token, chance in new.items():
        mean[token] = mean.get(token, 0.0) + chance * weight
    return mean if len(mean) <= _KEPT else dict(sorted(mean.items(), key=itemgetter(1))[-_KEPT:])
