"""Chooses each round's drafts: whichever promise the most tokens for their cost, or none."""

from dataclasses import dataclass

import numpy as np

from sfi_compile.decode.exact.costs import DENSE, DRAFT, SELECT, Costs
from sfi_compile.decode.exact.lookup import Proposal
from sfi_compile.decode.exact.rates import Rate
from sfi_compile.kernels.verification import MOST_QUERIES

WIDTHS = (2, 4, 8, MOST_QUERIES)  # of a verification; each has its own CUDA graph
_PRIOR_ACCEPTANCE = 0.85
_LEAST_GAIN = 1.08  # over dense steps, which wait for the host less often
_LEAD = 32  # tokens ahead of the last row, at which a row's gain counts half
_TOKENS_A_USE, _MOST_USES = 4, 128


@dataclass(frozen=True)
class RoundPlan:
    width: int
    counts: list[int]  # each row's drafted tokens
    by_model: list[bool]
    looked_up: list[list[int]]  # the drafts of the other rows

    @property
    def draft_steps(self) -> int:
        return max(count * by_model for count, by_model in zip(self.counts, self.by_model, strict=True))


class Planner:
    def __init__(self, costs: Costs, most_steps: int, widths: tuple[int, ...] = WIDTHS) -> None:
        self._costs, self._most_steps, self._widths = costs, most_steps, widths
        self.acceptance = Rate(_PRIOR_ACCEPTANCE)  # of a fast step's token, if those before it are accepted

    def plan(self, left: list[int], proposals: list[Proposal], has_evidence: bool) -> RoundPlan | None:
        """For rows with `left` tokens to go. None means plain dense steps."""
        remaining = np.array(left)
        by_lookup = _expected([each.chances for each in proposals], remaining)
        by_model = _expected([[self.acceptance.value] * self._most_steps], remaining)
        # The call ends with its last row. So rows that are ahead count for less, and the mean over rows is geometric.
        worth = (remaining > 0) / (1 + (remaining.max() - remaining) / _LEAD)
        worth /= worth.sum()
        costs = self._costs.of((DENSE, DRAFT, SELECT, *WIDTHS), min(max(left) / _TOKENS_A_USE, _MOST_USES))

        options = []
        for width in self._widths:
            steps = np.arange(min(width - 1, self._most_steps) + 1)
            tokens = np.exp(worth @ np.log1p(np.maximum(by_lookup[:, width - 1, None], by_model[:, steps])))
            speeds = tokens / (costs[width] + steps * costs[DRAFT] + (steps > 0) * costs[SELECT])
            options.append((speeds.max(), width, int(speeds.argmax())))
        speed, width, best_steps = max(options)
        if speed < _LEAST_GAIN / costs[DENSE]:
            return None
        # Without evidence nothing can be selected, so this round only gathers it.
        best_steps *= has_evidence
        uses_model = (by_model[:, best_steps] > by_lookup[:, width - 1]).tolist()
        looked_up = [
            [] if flag else each.tokens[: min(width, count) - 1]
            for flag, each, count in zip(uses_model, proposals, left, strict=True)
        ]
        counts = [
            min(best_steps, count - 1) if flag else len(tokens)
            for flag, tokens, count in zip(uses_model, looked_up, left, strict=True)
        ]
        return RoundPlan(width, counts, uses_model, looked_up)


def _expected(chances: list[list[float]], left: np.ndarray) -> np.ndarray:
    """[B, MOST_QUERIES]: the accepted tokens to expect of a draft of each length. None may pass the row's limit."""
    padded = np.array([[1.0, *each, *[0.0] * (MOST_QUERIES - 1 - len(each))] for each in chances])
    lengths = np.arange(MOST_QUERIES)
    return (padded.cumprod(1) * ((lengths > 0) & (lengths < left[:, None]))).cumsum(1)
