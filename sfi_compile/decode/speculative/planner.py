"""Chooses each round's drafts: whichever promise the most tokens for their cost, or none."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sfi_compile.decode.engine.transcript import Taken
from sfi_compile.decode.speculative.costs import Costs, Draft, Verification
from sfi_compile.decode.speculative.gains import Facts, Gains
from sfi_compile.kernels.attention import MOST_QUERIES

WIDTHS = (2, 4, 8, 16, 32, MOST_QUERIES)  # of a verification; each has its own CUDA graph
_LEAST_GAIN = 1.05  # over plain steps
_LEAD = 32  # tokens ahead of the last row, at which a row's gain counts half
_MOST_AHEAD = 512  # tokens that a cost of starting is spread over, since the call may end sooner
_BUDGET_SHARE = 0.02  # of the plain steps that a call could take, which it adds to the speculation budget
_MOST_CARRIED = 8.0  # of that budget, from one call to the next
_AT_RISK = 0.5  # of that budget, in one round
_LONG_ROUND = 0.5  # attention's share of a step, from which knowing the last round matters more than a wait


@dataclass(frozen=True)
class RoundPlan:
    verification: Verification
    matched: list[int]  # as the planner knew it
    draft: Draft = Draft(1)
    draft_steps: int = 0
    quotas: tuple[int, ...] = ()  # the most tokens that those draft for each row
    waits: bool = False  # it must be planned and queued with all earlier rounds known

    @property
    def width(self) -> int:
        return self.verification.width


class _Option(NamedTuple):
    each_token: float  # its cost, in plain steps
    choice: int
    steps: int = 0
    draft: Draft = Draft(1)


class _Worth:
    """What each row's tokens are worth to the call.

    Attention ends with its row, so there all tokens count alike, and a row that copies need not wait for one that
    strays. The weights are read until the last row ends, so there rows that are ahead count for less.
    """

    def __init__(self, left: np.ndarray, attention_share: float) -> None:
        paces = (left > 0) / (1 + ((left.max() - left) / _LEAD) ** 2)
        self._share, self._alike, self._by_pace = attention_share, (left > 0) / (left > 0).sum(), paces / paces.sum()

    def tokens(self, gains: np.ndarray) -> np.ndarray:
        """A round's worth in plain steps, if so many drafted tokens [..., rows] stand."""
        return self._share * (1 + gains @ self._alike) + (1 - self._share) * np.exp(np.log1p(gains) @ self._by_pace)


class Planner:
    """Plans rounds and learns from each, over several calls. A round may risk only part of the speculation budget."""

    def __init__(self, costs: Costs) -> None:
        self.costs, self.gains = costs, Gains()
        self._budget = 0.0  # the speculation budget: what drafts may still lose, in plain steps

    def begin_call(self, left: list[int], drafts: Sequence[Draft], longest_chain: int) -> None:
        """Begins a call whose rows have so many tokens to go, and in which such steps may draft so many a round."""
        self._budget = min(self._budget, _MOST_CARRIED) + _BUDGET_SHARE * max(left)
        self._drafts, self._longest_chain = drafts if longest_chain else (), longest_chain

    def plan(self, left: list[int], matched: list[int], choices: Sequence[Verification]) -> RoundPlan | None:
        """The best plan for rows with `left` tokens to go, or None for plain steps."""
        remaining, costs = np.array(left), self.costs.of((*self._drafts, *choices))
        worth, ahead = _Worth(remaining, self.costs.attention_share), min(max(left), _MOST_AHEAD)
        by_match = {each: [self.gains.of_tree(each, choice.width) for choice in choices] for each in set(matched)}
        rooms = np.minimum([[each.width] for each in choices], remaining.clip(min=1)) - 1  # [choices, rows]
        by_tree = np.minimum(np.array([by_match[each] for each in matched]).T, rooms)
        cost, outlay = np.array([(costs[each], self.costs.of_starting(each)) for each in choices]).T

        def best(cost: np.ndarray, outlay: np.ndarray, gains: np.ndarray) -> tuple[float, int]:
            each_token = cost / worth.tokens(gains) + outlay / ahead
            each_token[cost - 1 > self._budget * _AT_RISK] = np.inf
            return each_token.min(), int(each_token.argmin())

        options, quotas = [_Option(*best(cost, outlay, by_tree))], rooms.clip(max=self._longest_chain)
        steps = np.arange(1, max(quotas.max(), 1) + 1)[:, None]
        for draft in self._drafts:
            gains = self.gains.of_chains(np.minimum(steps[..., None] * self.gains.pace(draft), quotas))
            terms = cost + steps * costs[draft], outlay + self.costs.of_starting(draft), np.maximum(gains, by_tree)
            each_token, place = best(*terms)
            options.append(_Option(each_token, place % len(choices), place // len(choices) + 1, draft))
        if (option := min(options)).each_token > 1 / _LEAST_GAIN:
            return None
        # A row whose tree gives more by itself takes no part in the steps.
        own, drafted = quotas[option.choice], option.steps * self.gains.pace(option.draft)
        own = own * (self.gains.of_chains(own.clip(max=drafted)) > by_tree[option.choice])
        waits = bool(own.any() or (self._drafts and self.costs.attention_share > _LONG_ROUND))
        count = min(option.steps, int(own.max()))
        return RoundPlan(choices[option.choice], matched, option.draft, count, tuple(own.tolist()), waits)

    def learn(self, plan: RoundPlan | None, taken: list[Taken], facts: list[Facts], left: list[int]) -> None:
        """Notes what each row took, of the `left` tokens that it had to go."""
        numbers = [each.number for each in taken]
        self.gains.fade(max(numbers))
        if plan is None or not any(numbers):
            return
        for own, matched, (number, accepted, _), room in zip(facts, plan.matched, taken, left, strict=True):
            if own.steps:
                self.gains.note_steps(plan.draft, own, accepted)
            elif number and own.drafted and room >= plan.width:
                self.gains.note_tree(matched, plan.width, accepted)
        last = max(left) - max(each - number for each, number in zip(left, numbers, strict=True))
        share, costs = self.costs.attention_share, self.costs.of((*self._drafts, plan.verification))
        progress = share * sum(numbers) / sum(map(bool, numbers)) + (1 - share) * last
        self._budget += progress - (costs[plan.verification] + plan.draft_steps * costs.get(plan.draft, 0))
