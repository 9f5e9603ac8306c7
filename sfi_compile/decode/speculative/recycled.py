"""Drafts at no model cost: the tokens that the model found likely after the same few tokens, in earlier passes."""

from collections.abc import Iterable
from operator import itemgetter

import torch
from torch import Tensor

Context = tuple[int, ...]  # the last tokens, up to `CONTEXT`
Chances = dict[int, float]  # by token

CONTEXT = 3
_LIKELY = 8  # tokens that a pass gives for each place
_KEPT = 12  # tokens for each context, at least
_GROUPS = 256
# By the tokens of a context: its share of the chance that longer ones leave, and new logits' weight over all older.
_TRUST = (0.4, 0.55, 0.4, 0.45)
_GROWTH = (0.04, 0.45, 1.0, 1.5)
_MOST_WEIGHT = 1e9
_WARM = 1024  # contexts
_MOST_CONTEXTS = 2**16


def likely_tokens(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The likeliest tokens [B, W, N] after each place, and their chances, both roughly.

    Only the best of each group of tokens takes part, since a true top-k of the vocabulary would cost far more.
    """
    groups = min(_GROUPS, logits.shape[2])
    best, places = logits[..., : logits.shape[2] // groups * groups].unflatten(2, (-1, groups)).max(2)
    chances, chosen = best.softmax(2, dtype=torch.float32).topk(min(_LIKELY, groups), sorted=False)
    return chosen.add(places.gather(2, chosen), alpha=groups), chances.nan_to_num_(0)


class _Mean:
    """A running mean of chances. Each new term weighs more than the last, which costs less than fading the old ones."""

    __slots__ = ("sums", "weight")

    def __init__(self, chances: Chances) -> None:
        self.sums, self.weight = chances, 1.0

    def add(self, tokens: list[int], chances: list[float], growth: float) -> None:
        sums, weight = self.sums, self.weight * growth
        for token, chance in zip(tokens, chances, strict=False):
            sums[token] = sums.get(token, 0.0) + weight * chance
        self.weight += weight
        if len(sums) > 2 * _KEPT or self.weight > _MOST_WEIGHT:
            best = sorted(sums.items(), key=itemgetter(1))[-_KEPT:]
            self.sums, self.weight = {token: each / self.weight for token, each in best}, 1.0


class Recycled:
    """The model's chances after each context, in one call. The newest matter most, so none outlive it."""

    def __init__(self) -> None:
        self._means: dict[Context, _Mean] = {}

    @property
    def coldness(self) -> float:
        """How much it has yet to learn, from 1 to 0."""
        return max(1 - len(self._means) / _WARM, 0)

    def learn(self, places: Iterable[tuple[Context, list[int], list[float]]]) -> None:
        if len(means := self._means) > _MOST_CONTEXTS:
            means = self._means = {context: mean for context, mean in means.items() if len(context) < 2}
        for context, tokens, chances in places:
            for length, growth in enumerate(_GROWTH[: len(context) + 1]):
                if (mean := means.get(key := context[len(context) - length :])) is None:
                    means[key] = _Mean(dict(zip(tokens, chances, strict=False)))
                else:
                    mean.add(tokens, chances, growth)

    def add_chances(self, context: Context, chances: Chances, share: float) -> None:
        """Shares out `share` among the tokens that may follow. Longer contexts take theirs first."""
        for length in range(len(context), -1, -1):
            if (mean := self._means.get(context[len(context) - length :])) is not None:
                unit = share * _TRUST[length] / mean.weight
                share *= 1 - _TRUST[length]
                for token, each in mean.sums.items():
                    chances[token] = chances.get(token, 0.0) + unit * each
