"""Chooses each round's drafts: whichever promise the most tokens for their cost, or none."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sfi_compile.decode.speculative.costs import DRAFT, DRAFTS, Costs
from sfi_compile.decode.speculative.lookup import Proposal
from sfi_compile.decode.speculative.rates import Rate
from sfi_compile.kernels.attention import MOST_QUERIES

WIDTHS = (2, 4, 8, 16, 32, MOST_QUERIES)  # of a verification; each has its own CUDA graph
_PRIOR_ACCEPTANCE = 0.95
_REJECTIONS = {draft: share**-0.5 for draft, share in DRAFTS.items()}  # they follow a sample's error
_LEAST_GAIN = 1.08  # over dense steps, which wait for the host less often
_LEAST_HELP = 0.05  # tokens that draft steps must add to a row's look-up
_LEAST_CHANCE = 0.05  # of a looked-up token that is worth verifying
_LEAD = 32  # tokens ahead of the last row, at which a row's gain counts half
_MOST_AHEAD = 512  # tokens that a cost of starting is spread over, since the call may end sooner
_BUDGET_SHARE = 0.02  # of the dense steps that a call could take, which it adds to the speculation budget
_MOST_CARRIED = 8.0  # of that budget, from one call to the next
_AT_RISK = 0.5  # of that budget, in one round


@dataclass(frozen=True)
class RoundPlan:
    width: int
    counts: list[int]  # each row's drafted tokens
    by_model: list[int]  # so many of those, from the first, come from draft steps
    looked_up: list[list[int]]  # the others stand at their places here
    draft: str = DRAFT

    @property
    def draft_steps(self) -> int:
        return max(self.by_model)


class Planner:
    """Plans rounds and learns from each, over several calls. A round may risk only part of the speculation budget."""

    def __init__(self, costs: Costs) -> None:
        self.costs, self._most_steps = costs, 0
        self.acceptance = Rate(_PRIOR_ACCEPTANCE)  # of a draft step's token, if those before it are accepted
        self._budget = 0.0  # the speculation budget: what drafts may still lose, in dense steps

    def begin_call(self, tokens: int, most_steps: int) -> None:
        """Begins a call of up to so many new `tokens`, whose drafts have at most so many steps."""
        self._budget = min(self._budget, _MOST_CARRIED) + _BUDGET_SHARE * tokens
        self._most_steps = most_steps

    def plan(self, left: list[int], proposals: list[Proposal], widths: Sequence[int] = WIDTHS) -> RoundPlan | None:
        """The best plan for rows with `left` tokens to go, or None for plain dense steps."""
        remaining, costs = np.array(left), self.costs.of((*DRAFTS, *widths))
        is_wanted, ahead = np.arange(1, MOST_QUERIES) < remaining[:, None], min(max(left), _MOST_AHEAD)
        looked_up = np.stack([each.reach for each in proposals]) * is_wanted
        by_lookup = _expected(looked_up)
        # The call ends with its last row. So rows that are ahead count for less, and the mean over rows is geometric.
        worth = (remaining > 0) / (1 + ((remaining.max() - remaining) / _LEAD) ** 2)
        worth /= worth.sum()

        options, helps = [], {}
        for draft, rejections in _REJECTIONS.items():
            reach = max(1 - (1 - self.acceptance.value) * rejections, 0) ** np.arange(1, MOST_QUERIES)
            helps[draft] = _expected(np.maximum(reach * is_wanted, looked_up)) - by_lookup
            outlay = self.costs.of_starting(draft)
            for width in widths:
                steps = np.arange(min(width - 1, self._most_steps) + 1)
                tokens = np.exp(worth @ np.log1p(by_lookup[:, width - 1, None] + helps[draft][:, steps]))
                cost = costs[width] + steps * costs[draft]
                each_token = cost / tokens + (self.costs.of_starting(width) + outlay * (steps > 0)) / ahead
                each_token[cost - 1 > self._budget * _AT_RISK] = np.inf
                options.append((each_token.min(), width, int(each_token.argmin()), draft))
        each_token, width, best_steps, draft = min(options)
        if each_token > 1 / _LEAST_GAIN:
            return None
        by_model = np.minimum(best_steps, remaining - 1) * (helps[draft][:, best_steps] > _LEAST_HELP)
        counts = np.maximum(by_model, (looked_up[:, : width - 1] > _LEAST_CHANCE).sum(1)).tolist()
        tokens_by_row = [each.tokens[:count] for each, count in zip(proposals, counts, strict=True)]
        return RoundPlan(width, counts, by_model.tolist(), tokens_by_row, draft)

    def learn(self, plan: RoundPlan, accepted: list[int], progress: int) -> None:
        """Notes each row's `accepted` tokens, and the `progress` of the last row, which the call waits for."""
        for count, drafted in zip(accepted, plan.by_model, strict=True):
            self.acceptance.note(min(count, drafted) * _REJECTIONS[plan.draft], count < drafted)
        costs = self.costs.of((plan.draft, plan.width))
        self._budget += progress - (costs[plan.width] + plan.draft_steps * costs[plan.draft])


def _expected(reach: np.ndarray) -> np.ndarray:
    """The accepted tokens to expect at each length from 0, by the chance that a draft stands up to each token."""
    return np.pad(reach.cumsum(1), ((0, 0), (1, 0)))
