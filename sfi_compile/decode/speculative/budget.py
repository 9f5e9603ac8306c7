"""Bounds what drafts can lose: a round may risk only a small stake, and what earlier rounds have gained."""

_BUDGET_SHARE = 0.02  # of the dense steps that a call could take
_MOST_CARRIED = 8.0  # from one call to the next
_AT_RISK = 0.5  # of the balance, in one round


class SpeculationBudget:
    """In dense steps."""

    def __init__(self) -> None:
        self._balance = 0.0

    def begin_call(self, steps: int) -> None:
        self._balance = min(self._balance, _MOST_CARRIED) + _BUDGET_SHARE * steps

    @property
    def most_at_risk(self) -> float:
        return self._balance * _AT_RISK

    def settle(self, cost: float, progress: int) -> None:
        """`progress` is that of the row that is furthest from its end, since the call waits for it."""
        self._balance += progress - cost
