"""Chooses each round's drafts: whichever promise to end the call soonest, or none."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sfi_compile.decode.engine.transcript import Taken
from sfi_compile.decode.speculative.costs import PLAIN, Costs, Draft, Verification
from sfi_compile.decode.speculative.gains import Facts, Gains
from sfi_compile.kernels.attention import MOST_QUERIES

WIDTHS = (2, 4, 8, 16, 32, MOST_QUERIES)  # of a verification; each has its own CUDA graph
_LEAST_GAIN = 1.05  # over plain steps
_MOST_AHEAD = 512  # tokens that a cost of starting is spread over, since the call may end sooner
_BUDGET_SHARE = 0.02  # of the plain steps that a call could take, which it adds to the speculation budget
_MOST_CARRIED = 8.0  # of that budget, from one call to the next
_AT_RISK = 0.5  # of that budget, in one round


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
    time: float  # that the call would still take, in plain steps
    choice: int
    steps: int = 0
    draft: Draft = Draft(1)


class Planner:
    """Plans rounds and learns from each, over several calls. A round may risk only part of the speculation budget.

    It takes the round that would end the call soonest if it were repeated. A row's attention ends with the row, but
    the weights are read until the last one ends. So rows that copy leave early, and then cost one that strays nothing.
    """

    def __init__(self, costs: Costs) -> None:
        self.costs, self.gains = costs, Gains()
        self._budget = 0.0  # the speculation budget: what drafts may still lose, in plain steps

    def begin_call(self, left: list[int], drafts: Sequence[Draft], longest_chain: int) -> None:
        """Begins a call whose rows have so many tokens to go, and in which such steps may draft so many a round."""
        self._budget = min(self._budget, _MOST_CARRIED) + _BUDGET_SHARE * max(left)
        self._drafts, self._longest_chain = drafts if longest_chain else (), longest_chain

    def plan(self, left: list[int], matched: list[int], choices: Sequence[Verification]) -> RoundPlan | None:
        """The best plan for rows with `left` tokens to go, or None for plain steps."""
        remaining, costs = np.array(left), self.costs.of((PLAIN, *self._drafts, *choices))
        shares = np.array(self.costs.lengths) / sum(self.costs.lengths)
        by_match = {each: [self.gains.of_tree(each, choice.width) for choice in choices] for each in set(matched)}
        rooms = np.minimum([[each.width] for each in choices], remaining.clip(min=1)) - 1  # [choices, rows]
        by_tree = np.minimum(np.array([by_match[each] for each in matched]).T, rooms)
        quotas = rooms.clip(max=self._longest_chain)
        verifying = np.array([costs[each] for each in choices])
        outlays = np.array([self.costs.of_starting(each) for each in choices])

        def best(cost: np.ndarray, outlay: np.ndarray, gains: np.ndarray) -> tuple[float, int]:
            """The least time to the call's end, and its flat place. Each `cost` is a `Cost`, and `gains` are by row."""
            rounds = remaining / (1 + gains)
            times = cost[..., 0] * rounds.max(-1) + cost[..., 1] * (rounds @ shares)
            times += outlay * max(max(left) / _MOST_AHEAD, 1)
            times[cost.sum(-1) - 1 > self._budget * _AT_RISK] = np.inf
            return times.min(), int(times.argmin())

        options = [_Option(*best(verifying, outlays, by_tree))]
        steps = np.arange(1, max(quotas.max(), 1) + 1)[:, None, None]
        for draft in self._drafts:
            gains = np.maximum(self.gains.of_chains(np.minimum(steps * self.gains.pace(draft), quotas)), by_tree)
            cost = verifying + steps * np.array(costs[draft])
            time, place = best(cost, outlays + self.costs.of_starting(draft), gains)
            options.append(_Option(time, place % len(choices), place // len(choices) + 1, draft))
        option, plain = min(options), costs[PLAIN]
        if option.time * _LEAST_GAIN > plain.fixed * max(left) + plain.attention * (remaining @ shares):
            return None
        # A row whose tree gives more by itself takes no part in the steps.
        own, drafted = quotas[option.choice], option.steps * self.gains.pace(option.draft)
        own = own * (self.gains.of_chains(own.clip(max=drafted)) > by_tree[option.choice])
        waits = bool(own.any() or (self._drafts and plain.attention > plain.fixed))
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
        costs = self.costs.of((PLAIN, *self._drafts, plan.verification))
        self._budget += costs[PLAIN].fixed * last + costs[PLAIN].attention * sum(numbers) / sum(map(bool, numbers))
        self._budget -= costs[plan.verification].total
        if plan.draft_steps:
            self._budget -= plan.draft_steps * costs[plan.draft].total
