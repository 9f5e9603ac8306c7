"""Chooses each round's drafts: whichever promise the most tokens for their cost, or none."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sfi_compile.decode.speculative.costs import DRAFT, DRAFTS, Costs, Phase, Verification
from sfi_compile.decode.speculative.rates import Rate
from sfi_compile.decode.speculative.tree import Tree
from sfi_compile.kernels.attention import MOST_QUERIES

WIDTHS = (2, 4, 8, 16, 32, MOST_QUERIES)  # of a verification; each has its own CUDA graph
_PRIOR_ACCEPTANCE = 0.95
_OWN_WEIGHT = 96  # tokens that all rows' acceptance counts for in one row's
_REJECTIONS = {draft: share**-0.5 for draft, share in DRAFTS.items()}  # they follow a sample's error
_LEAST_GAIN = 1.08  # over plain steps, which wait for the host less often
_USUAL_GROWTH = 0.7  # of the most that a tree's further nodes could add
_LESSON = 0.02  # tokens that a node's logits will be worth to later trees, while few are known
_LEAD = 32  # tokens ahead of the last row, at which a row's gain counts half
_MOST_AHEAD = 512  # tokens that a cost of starting is spread over, since the call may end sooner
_BUDGET_SHARE = 0.02  # of the plain steps that a call could take, which it adds to the speculation budget
_MOST_CARRIED = 8.0  # of that budget, from one call to the next
_AT_RISK = 0.5  # of that budget, in one round


@dataclass(frozen=True)
class RoundPlan:
    verification: Verification
    trees: list[Tree]  # a row with draft steps gets another after those
    steps: list[int]  # each row's draft steps
    draft: str = DRAFT

    @property
    def width(self) -> int:
        return self.verification.width

    @property
    def counts(self) -> list[int]:
        """Each row's drafted tokens."""
        return [tree.size_within(self.width) - 1 for tree in self.trees]

    @property
    def draft_steps(self) -> int:
        return max(self.steps)


class _Option(NamedTuple):
    each_token: float  # its cost, in plain steps
    verification: Verification
    steps: int = 0
    draft: str = DRAFT


class _Worth:
    """What each row's tokens are worth to the call.

    Attention ends with its row, so there all tokens count alike, and a row that copies need not wait for one that
    strays. The weights are read until the last row ends, so there rows that are ahead count for less.
    """

    def __init__(self, left: list[int], attention_share: float) -> None:
        last, running = max(left), sum(map(bool, left))
        paces = [bool(each) / (1 + ((last - each) / _LEAD) ** 2) for each in left]
        self._share, total = attention_share, sum(paces)
        self.alike, self.by_pace = [bool(each) / running for each in left], [each / total for each in paces]

    def of_row(self, row: int) -> float:
        return self._share * self.alike[row] + (1 - self._share) * self.by_pace[row]

    def tokens(self, gains: Sequence[float]) -> float:
        """A round's worth in plain steps, if so many drafted tokens of each row stand."""
        mean = 1 + sum(worth * gain for worth, gain in zip(self.alike, gains, strict=True))
        pace = math.exp(sum(worth * math.log1p(gain) for worth, gain in zip(self.by_pace, gains, strict=True)))
        return self._share * mean + (1 - self._share) * pace

    def tokens_of_many(self, gains: np.ndarray) -> np.ndarray:
        """The same for [..., rows]."""
        return self._share * (1 + gains @ self.alike) + (1 - self._share) * np.exp(np.log1p(gains) @ self.by_pace)


class Planner:
    """Plans rounds and learns from each, over several calls. A round may risk only part of the speculation budget."""

    def __init__(self, costs: Costs) -> None:
        self.costs = costs
        self.acceptance = Rate(_PRIOR_ACCEPTANCE)  # of a draft step's token, if those before it are accepted
        self._trust = Rate(1.0)  # the tokens that trees gave, over those that they promised
        self._budget = 0.0  # the speculation budget: what drafts may still lose, in plain steps

    def begin_call(self, left: list[int], most_steps: int) -> None:
        """Begins a call whose rows have so many tokens to go, and whose drafts have at most so many steps."""
        self._budget = min(self._budget, _MOST_CARRIED) + _BUDGET_SHARE * max(left)
        self._most_steps = most_steps
        self._by_row = [Rate(_PRIOR_ACCEPTANCE) for _ in left]

    def plan(
        self, left: list[int], trees: list[Tree], choices: Sequence[Verification], coldness: float
    ) -> RoundPlan | None:
        """The best plan, or None for plain steps. It grows the `trees`, and `choices` come by rising width."""
        costs, ahead = self.costs.of((*DRAFTS, *choices)), min(max(left), _MOST_AHEAD)
        worth, trust = _Worth(left, self.costs.attention_share), self._trust.value
        best = _Option(1 / _LEAST_GAIN, Verification(1))
        for choice in (each for each in choices if costs[each] - 1 <= self._budget * _AT_RISK):
            width, outlay = choice.width, self.costs.of_starting(choice) / ahead
            lesson = _LESSON * coldness * min(width, max(left) - 1)
            # Growing takes the host's time, during which the device waits.
            hopes = [trust * (tree.gain(width) + _USUAL_GROWTH * tree.most_gain(width)) for tree in trees]
            if costs[choice] / (worth.tokens(hopes) + lesson) + outlay < best.each_token:
                for tree in trees:
                    tree.grow(width)
                tokens = worth.tokens([trust * tree.gain(width) for tree in trees]) + lesson
                best = min(best, _Option(costs[choice] / tokens + outlay, choice))
        if self._most_steps:
            gains = np.array([[trust * tree.gain(choice.width) for tree in trees] for choice in choices])
            best = min(best, *(self._best_with(draft, left, gains, choices, costs, worth) for draft in DRAFTS))
        if best.verification.width == 1:
            return None
        steps = [0] * len(trees)
        if best.steps:
            reaches, shares = self._reach(best.draft, left)[: best.steps].T, self.costs.row_shares(best.draft)
            for row, (reach, share, tree) in enumerate(zip(reaches, shares, trees, strict=True)):
                # A row drafts on while its next token is worth more than its part of a step.
                own = reach[reach * worth.of_row(row) * best.each_token > share * costs[best.draft]]
                steps[row] = len(own) if own.sum() > trust * tree.gain(best.verification.width) else 0
        return RoundPlan(best.verification, trees, steps, best.draft)

    def learn(self, plan: RoundPlan | None, accepted: list[int], numbers: list[int], left: list[int]) -> None:
        """Notes each row's `accepted` drafts and all its new tokens, of the `left` that it had to go."""
        for rate in (self.acceptance, self._trust, *self._by_row):
            rate.fade(max(numbers))
        if plan is None:
            return
        for own, tree, count, steps in zip(self._by_row, plan.trees, accepted, plan.steps, strict=True):
            for rate in (self.acceptance, own):
                rate.note(min(count, steps) * _REJECTIONS[plan.draft], count < steps)
            if count >= steps:
                self._trust.note(count - steps, tree.gain(plan.width) - (count - steps))
        last = max(left) - max(each - number for each, number in zip(left, numbers, strict=True))
        share, costs = self.costs.attention_share, self.costs.of((plan.draft, plan.verification))
        progress = share * sum(numbers) / max(sum(map(bool, left)), 1) + (1 - share) * last
        self._budget += progress - (costs[plan.verification] + plan.draft_steps * costs[plan.draft])

    def _reach(self, draft: str, left: list[int]) -> np.ndarray:
        """[steps, rows]: the chance that a row's draft stands up to each step."""
        rates = np.array([own.near(self.acceptance.value, _OWN_WEIGHT) for own in self._by_row])
        steps = np.arange(1, min(self._most_steps + 1, MOST_QUERIES))[:, None]
        return np.maximum(1 - (1 - rates) * _REJECTIONS[draft], 0) ** steps * (steps < np.array(left))

    def _best_with(
        self,
        draft: str,
        left: list[int],
        gains: np.ndarray,
        choices: Sequence[Verification],
        costs: dict[Phase, float],
        worth: _Worth,
    ) -> _Option:
        """The best round with such draft steps. `gains` [choices, rows] are the trees', which a row may keep."""
        by_steps = self._reach(draft, left).cumsum(0)
        steps, widths = np.arange(1, len(by_steps) + 1), np.array([[each.width] for each in choices])
        cost = np.array([[costs[each]] for each in choices]) + steps * costs[draft]
        outlay = np.array([[self.costs.of_starting(each)] for each in choices]) + self.costs.of_starting(draft)
        each_token = cost / worth.tokens_of_many(np.maximum(by_steps, gains[:, None]))
        each_token += outlay / min(max(left), _MOST_AHEAD)
        each_token[(steps >= widths) | (cost - 1 > self._budget * _AT_RISK)] = np.inf
        choice, step = divmod(int(each_token.argmin()), len(steps))
        return _Option(each_token[choice, step], choices[choice], step + 1, draft)
