"""What each phase of a round costs: an estimate from the bytes that it reads, later corrected by the clock."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

from sfi_compile.config import Config
from sfi_compile.kernels.common.step import Budget
from sfi_compile.kernels.sampled import reads_for

PLAIN = "plain"  # a step with no draft


class Draft(NamedTuple):
    """A step of exact mode that drafts on a sample. With a width above 1 it guesses ahead, as a verification does."""

    width: int


class Verification(NamedTuple):
    width: int
    is_sampled: bool = False


Phase = str | Draft | Verification
# The share of `selected` that each starts from. A wider one's sample grows from that, but less than for a result.
DRAFTS = {Draft(1): 1.0, Draft(2): 0.7, Draft(4): 0.5}

_TIMINGS = 5  # that are remembered for each phase
_LEAST_TIMINGS = 2  # so that one hiccup cannot rule a phase out for good


def draft_configs(config: Config) -> dict[Draft, Config]:
    """The options of each kind of draft step. They sample whatever the preset, unless that is dense."""
    if config.method == "dense":
        return dict.fromkeys(DRAFTS, Config(preset="dense"))
    sizes = {"sink": config.sink, "recent": config.recent, "tolerance": config.tolerance}
    return {draft: Config(selected=math.ceil(config.selected * share), **sizes) for draft, share in DRAFTS.items()}


class Machine(NamedTuple):
    step: float  # a step without attention, in reads of the weights
    verification: float  # the same with two tokens a row or more
    token: float  # one more token in a pass, in the same
    draft: float  # what a draft step adds whatever the context, in the same
    capture: float  # a phase's warm-up and CUDA graph, in the same
    free: int  # query tokens that cost no more than reading the cache
    query: float  # each further one, in reads of the cache
    scan: float  # in the same, for up to `scanned` tokens
    scanned: float
    gather: float  # a kept position, in positions that are read in order
    shared: float  # a position in a pass over shared prefixes, in the same

    def dense_reads(self, length: int, tokens: int = 1) -> float:
        """What a row's attention costs, in positions that are read in order."""
        return length * (1 + max(tokens - self.free, 0) * self.query)

    def sampled_reads(self, budget: Budget, length: int, tokens: int = 1) -> float:
        if length <= budget.most_read_whole:
            return self.dense_reads(length, tokens)
        return length * self.scan * max(tokens / self.scanned, 1) + reads_for(budget, length) * self.gather


# Rough figures from an H100 and from two x86 cores.
GPU = Machine(1.4, 1.5, 0.009, 0.25, capture=20, free=24, query=0.028, scan=0.1, scanned=3, gather=1.2, shared=1.15)
CPU = Machine(1.3, 2.3, 0.07, 0.2, capture=0, free=1, query=0.17, scan=0.5, scanned=1, gather=2, shared=4)


class Reads(NamedTuple):
    """What a step reads, in bytes, and the budget of each phase that samples."""

    weights: int
    spared: int  # of those, by a draft step
    position: int
    budgets: dict[Phase, Budget]
    routed: int = 0  # of the weights, those of a token's experts
    experts: int = 0

    def more_experts(self, tokens: int) -> float:
        """Those that so many tokens choose beyond the first one's, if they choose at random."""
        return self.experts and self.experts * (1 - (1 - self.routed / self.experts) ** tokens) - self.routed


class Costs:
    """The phases' costs. Estimates are all in one unit, which is arbitrary."""

    def __init__(self, reads: Reads, machine: Machine) -> None:
        self.reads, self._machine = reads, machine
        self._timings: dict[Phase, deque[float]] = defaultdict(lambda: deque(maxlen=_TIMINGS))
        self._corrections: dict[Phase, float] = {}
        self._started: set[Phase] = {PLAIN}

    def set_lengths(self, lengths: list[int], plain_reads: float) -> None:
        """Takes the lengths of all rows, with 0 for one that has ended, and what a plain step's attention costs."""
        self._lengths, self._plain_attention = list(lengths), plain_reads * self.reads.position
        self._plain = self._estimate(PLAIN)

    @property
    def attention_share(self) -> float:
        """The share of a plain step that ends with the rows, unlike the reading of the weights."""
        return self._plain_attention / self._plain

    def note(self, phase: Phase, seconds: float | None) -> None:
        """Notes a run of a phase, without `seconds` if its time says nothing, as when it compiled."""
        self._started.add(phase)
        if seconds is not None:
            (timings := self._timings[phase]).append(seconds / self._estimate(phase))
            if len(timings) >= _LEAST_TIMINGS:
                self._corrections[phase] = statistics.median_low(timings)

    def of(self, phases: Iterable[Phase]) -> dict[Phase, float]:
        """The cost of each phase, in plain steps."""
        known = self._corrections
        usual = statistics.median(known.values()) if known else 1.0
        plain = self._plain * known.get(PLAIN, usual)
        return {phase: self._estimate(phase) * known.get(phase, usual) / plain for phase in phases}

    def of_starting(self, phase: Phase) -> float:
        return (phase not in self._started) * self._machine.capture * self.reads.weights / self._plain

    def _estimate(self, phase: Phase) -> float:
        machine, (weights, spared, position, budgets, *_), rows = self._machine, self.reads, len(self._lengths)
        tokens = 1 if isinstance(phase, str) else phase.width
        step = weights * (machine.step + machine.token * (rows - 1)) + self.reads.more_experts(rows * tokens)
        if phase == PLAIN:
            return step + self._plain_attention
        if tokens > 1:
            step = step * machine.verification / machine.step + (tokens - 1) * weights * machine.token * rows
        if isinstance(phase, Draft):
            step += weights * machine.draft - spared
        if phase not in budgets:
            return step + machine.dense_reads(sum(self._lengths), tokens) * position
        return step + sum(machine.sampled_reads(budgets[phase], each, tokens) for each in self._lengths) * position
