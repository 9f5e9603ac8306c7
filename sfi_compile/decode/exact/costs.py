"""What each part of a round costs: an estimate from the bytes that it reads, corrected by the clock once it has run."""

import statistics
from collections import defaultdict, deque
from typing import NamedTuple

DENSE, DRAFT, SELECT = "dense", "draft", "select"
Part = str | int  # or the width of a verification

_TIMINGS = 5  # that are remembered for each part
_LEAST_TIMINGS = 2  # so that one hiccup cannot rule a part out for good


class _Machine(NamedTuple):
    step: float  # a step without attention, in reads of the weights
    verification: float  # the same with two tokens a row or more
    token: float  # one more token in a pass, in the same
    query: float  # one more query token, in reads of the cache
    gather: float  # a kept position, in positions that are read in order
    select: float  # in reads of the cache
    capture: float  # a part's warm-up and CUDA graph, in reads of the weights


# Rough figures from an H100 and from two x86 cores.
_GPU = _Machine(step=1.4, verification=1.6, token=0.005, query=0.008, gather=1.2, select=0.09, capture=20)
_CPU = _Machine(step=1.3, verification=2.3, token=0.07, query=0.17, gather=4, select=2, capture=0)


class Costs:
    """All in one unit, which is arbitrary."""

    def __init__(self, weight_bytes: int, position_bytes: int, budget: int, on_gpu: bool, trusts_clock: bool) -> None:
        self._weights, self._position_bytes, self._budget = weight_bytes, position_bytes, budget
        self._machine, self._trusts_clock = _GPU if on_gpu else _CPU, trusts_clock
        self._corrections: dict[Part, deque[float]] = defaultdict(lambda: deque(maxlen=_TIMINGS))
        self._started: set[Part] = {DENSE}
        self._rows = self._all = self._kept = 0

    def set_lengths(self, lengths: list[int]) -> None:
        """Of all rows; 0 for one that has ended."""
        self._rows, self._all = len(lengths), sum(lengths) * self._position_bytes
        self._kept = sum(min(length, self._budget) for length in lengths) * self._position_bytes

    def note(self, part: Part, seconds: float | None) -> None:
        """Without `seconds` for a run that compiled or captured."""
        self._started.add(part)
        if seconds is not None and self._trusts_clock:
            self._corrections[part].append(seconds / self._estimate(part))

    def of(self, parts: tuple[Part, ...], uses: float) -> dict[Part, float]:
        """A part that has not run yet spreads the cost of starting it over so many `uses`."""
        known = {
            part: statistics.median_low(each) for part, each in self._corrections.items() if len(each) >= _LEAST_TIMINGS
        }
        usual = statistics.median(known.values()) if known else 1.0
        start = self._machine.capture * self._weights / uses
        return {
            part: (self._estimate(part) + start * (part not in self._started)) * known.get(part, usual)
            for part in parts
        }

    def _estimate(self, part: Part) -> float:
        machine = self._machine
        step = self._weights * (machine.step + machine.token * (self._rows - 1))
        if isinstance(part, int):
            more = self._weights * machine.token * self._rows + self._all * machine.query
            return step * machine.verification / machine.step + self._all + (part - 1) * more
        if part == SELECT:
            return self._all * machine.select + step / 20
        return step + (self._all if part == DENSE else self._kept * machine.gather)
