"""How often drafted tokens are accepted, lately."""

_PRIOR_WEIGHT = 8  # tokens
_MEMORY = 256  # tokens


class Rate:
    """Old results fade, so a rate that is no longer measured returns to its prior, and drafting gets another try."""

    def __init__(self, prior: float) -> None:
        self._prior, self._accepted, self._rejected = prior, 0.0, 0.0

    @property
    def value(self) -> float:
        return (self._accepted + self._prior * _PRIOR_WEIGHT) / (self._accepted + self._rejected + _PRIOR_WEIGHT)

    def note(self, accepted: float, rejected: int) -> None:
        self._accepted += accepted
        self._rejected += rejected

    def fade(self, tokens: int) -> None:
        left = (1 - 1 / _MEMORY) ** tokens
        self._accepted *= left
        self._rejected *= left
