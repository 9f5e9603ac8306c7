"""What each phase of a round costs: an estimate from the bytes that it reads, later corrected by the clock."""

import math
import statistics
from collections import defaultdict, deque
from typing import NamedTuple

from sfi_compile.config import Config

DENSE, DRAFT, LEAN_DRAFT = "dense", "draft", "lean draft"
DRAFTS = {DRAFT: 1.0, LEAN_DRAFT: 0.5}  # the share of `selected` that each draws
Phase = str | int  # or the width of a verification

_TIMINGS = 5  # that are remembered for each phase
_LEAST_TIMINGS = 2  # so that one hiccup cannot rule a phase out for good


def draft_configs(config: Config) -> dict[str, Config]:
    """The options of each kind of draft step. They sample whatever the preset, unless that is dense."""
    if config.method == "dense":
        return dict.fromkeys(DRAFTS, Config(preset="dense"))
    sizes = {"sink": config.sink, "recent": config.recent, "tolerance": config.tolerance}
    return {draft: Config(selected=math.ceil(config.selected * share), **sizes) for draft, share in DRAFTS.items()}


class _Machine(NamedTuple):
    step: float  # a step without attention, in reads of the weights
    verification: float  # the same with two tokens a row or more
    token: float  # one more token in a pass, in the same
    draft: float  # what a draft step adds whatever the context, in the same
    capture: float  # a phase's warm-up and CUDA graph, in the same
    free: int  # query tokens that cost no more than reading the cache
    query: float  # each further one, in reads of the cache
    scan: float  # in the same
    gather: float  # a kept position, in positions that are read in order


# Rough figures from an H100 and from two x86 cores.
_GPU = _Machine(1.4, 1.6, token=0.005, draft=0.2, capture=20, free=24, query=0.028, scan=0.1, gather=1.2)
_CPU = _Machine(1.3, 2.3, token=0.07, draft=0.2, capture=0, free=1, query=0.17, scan=0.5, gather=2)


class Reads(NamedTuple):
    """What a step reads: in bytes, but for the budgets."""

    weights: int
    spared: int  # of those, by a draft step
    position: int
    budgets: dict[str, int]  # positions, by draft


class Costs:
    """The phases' costs. Estimates are all in one unit, which is arbitrary."""

    def __init__(self, reads: Reads, on_gpu: bool) -> None:
        self.reads, self._machine = reads, _GPU if on_gpu else _CPU
        self._corrections: dict[Phase, deque[float]] = defaultdict(lambda: deque(maxlen=_TIMINGS))
        self._started: set[Phase] = {DENSE}
        self._lengths: list[int] = []

    def set_lengths(self, lengths: list[int]) -> None:
        """Takes the lengths of all rows, with 0 for one that has ended."""
        self._lengths, self._all = list(lengths), sum(lengths) * self.reads.position

    def note(self, phase: Phase, seconds: float | None) -> None:
        """Notes a run of a phase, without `seconds` if its time says nothing, as when it compiled."""
        self._started.add(phase)
        if seconds is not None:
            self._corrections[phase].append(seconds / self._estimate(phase))

    def of(self, phases: tuple[Phase, ...]) -> dict[Phase, float]:
        """The cost of each phase, in dense steps."""
        known = {
            phase: statistics.median_low(each)
            for phase, each in self._corrections.items()
            if len(each) >= _LEAST_TIMINGS
        }
        usual = statistics.median(known.values()) if known else 1.0
        dense = self._estimate(DENSE) * known.get(DENSE, usual)
        return {phase: self._estimate(phase) * known.get(phase, usual) / dense for phase in phases}

    def of_starting(self, phase: Phase) -> float:
        return (phase not in self._started) * self._machine.capture * self.reads.weights / self._estimate(DENSE)

    def _estimate(self, phase: Phase) -> float:
        machine, (weights, spared, position, budgets), rows = self._machine, self.reads, len(self._lengths)
        step = weights * (machine.step + machine.token * (rows - 1))
        if isinstance(phase, int):
            attention = self._all * (1 + max(phase - machine.free, 0) * machine.query)
            return step * machine.verification / machine.step + (phase - 1) * weights * machine.token * rows + attention
        if phase == DENSE:
            return step + self._all
        kept = sum(min(length, budgets[phase]) for length in self._lengths) * position
        return step + weights * machine.draft - spared + self._all * machine.scan + kept * machine.gather
