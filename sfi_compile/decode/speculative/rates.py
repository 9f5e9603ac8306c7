"""How often drafted tokens are accepted, lately."""

_PRIOR_WEIGHT = 8  # tokens
_MEMORY = 256  # tokens


class Rate:
    """An acceptance rate. Old results fade, so one that is not measured returns to its prior, and gets another try."""

    def __init__(self, prior: float) -> None:
        self._prior, self._accepted, self._rejected = prior, 0.0, 0.0

    @property
    def value(self) -> float:
        return (self._accepted + self._prior * _PRIOR_WEIGHT) / (self._accepted + self._rejected + _PRIOR_WEIGHT)

    def note(self, accepted: float, rejected: float) -> None:
        self._accepted += accepted
        self._rejected += rejected

    def fade(self, tokens: int) -> None:
        left = (1 - 1 / _MEMORY) ** tokens
        self._accepted *= left
        self._rejected *= left
