"""What each phase of a round costs: an estimate from the bytes that it reads, later corrected by the clock."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

import torch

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
# The share of `selected` that each starts from. The wider one's grows from that, to little more than a lone token's.
DRAFTS = {Draft(1): 1.0, Draft(4): 0.5}

_TIMINGS = 5  # that are remembered for each phase
_LEAST_TIMINGS = 2  # so that one hiccup cannot rule a phase out for good


def width_of(phase: Phase) -> int:
    """Its tokens a row."""
    return 1 if isinstance(phase, str) else phase.width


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
    capture: float  # a phase's warm-up and CUDA graph, in the same
    free: int  # query tokens that cost no more than reading the cache
    query: float  # each further one, in reads of the cache
    scan: float  # in the same, for up to `scanned` tokens
    scanned: float
    gather: float  # a kept position, in positions that are read in order
    shared: float  # a position in a pass over shared prefixes, in the same
    latency: float  # what a sampled layer takes whatever its rows, in bytes that could be read meanwhile

    def dense_reads(self, length: int, tokens: int = 1) -> float:
        """What attention costs, in positions that are read in order."""
        return length * (1 + max(tokens - self.free, 0) * self.query)

    def sampled_reads(self, budget: Budget, lengths: list[int], position_bytes: float, tokens: int = 1) -> float:
        """The same for rows of those lengths, where a position takes so many bytes in one layer."""
        sampled = [each for each in lengths if each > budget.most_read_whole]
        reads = self.dense_reads(sum(lengths) - sum(sampled), tokens) + bool(sampled) * self.latency / position_bytes
        reads += sum(sampled) * self.scan * max(tokens / self.scanned, 1)
        return reads + sum(reads_for(budget, each) for each in sampled) * self.gather


# Rough figures from an H100 and from two x86 cores, whose caches already serve the rows that share a prefix.
GPU = Machine(1.45, 1.5, 0.007, 20, free=28, query=0.022, scan=0.08, scanned=2.5, gather=1.1, shared=1.1, latency=4e7)
CPU = Machine(1.3, 2.3, 0.07, 0, free=1, query=0.17, scan=0.5, scanned=1, gather=2, shared=math.inf, latency=0)


def machine_of(device: torch.device) -> Machine:
    return GPU if device.type == "cuda" else CPU


class Reads(NamedTuple):
    """What a step reads, in bytes, and the budget of each phase that samples."""

    weights: int
    spared: int  # of those, by a draft step
    layers: list[int]  # a position, in each layer that sees them all
    budgets: dict[Phase, Budget]
    routed: int = 0  # of the weights, those of a token's experts
    experts: int = 0

    def more_experts(self, tokens: int) -> float:
        """Those that so many tokens choose beyond the first one's, if they choose at random."""
        return self.experts and self.experts * (1 - (1 - self.routed / self.experts) ** tokens) - self.routed


class Cost(NamedTuple):
    fixed: float  # however many rows have ended
    attention: float

    @property
    def total(self) -> float:
        return self.fixed + self.attention


class Costs:
    """The phases' costs. Estimates are all in one unit, which is arbitrary."""

    def __init__(self, reads: Reads, machine: Machine) -> None:
        self.reads, self._machine, self._position = reads, machine, sum(reads.layers)
        self._timings: dict[Phase, deque[float]] = defaultdict(lambda: deque(maxlen=_TIMINGS))
        self._corrections: dict[Phase, float] = {}
        self._started: set[Phase] = {PLAIN}

    def set_lengths(self, lengths: list[int], plain_reads: float) -> None:
        """Takes the lengths of all rows, with 0 for one that has ended, and what a plain step's attention costs."""
        self.lengths, self._plain_reads = list(lengths), plain_reads
        self._plain = self._estimate(PLAIN).total

    def note(self, phase: Phase, seconds: float | None) -> None:
        """Notes a run of a phase, without `seconds` if its time says nothing, as when it compiled."""
        self._started.add(phase)
        if seconds is not None:
            (timings := self._timings[phase]).append(seconds / self._estimate(phase).total)
            if len(timings) >= _LEAST_TIMINGS:
                self._corrections[phase] = statistics.median_low(timings)

    def of(self, phases: Iterable[Phase]) -> dict[Phase, Cost]:
        """The cost of each phase, in plain steps."""
        known, costs = self._corrections, {}
        usual = statistics.median(known.values()) if known else 1.0
        for phase in phases:
            unit = known.get(phase, usual) / known.get(PLAIN, usual) / self._plain
            costs[phase] = Cost(*(each * unit for each in self._estimate(phase)))
        return costs

    def of_starting(self, phase: Phase) -> float:
        return (phase not in self._started) * self._machine.capture * self.reads.weights / self._plain

    def _estimate(self, phase: Phase) -> Cost:
        machine, reads, rows = self._machine, self.reads, len(self.lengths)
        tokens = width_of(phase)
        passes = (machine.verification if tokens > 1 else machine.step) + machine.token * (rows * tokens - 1)
        fixed = passes * reads.weights + reads.more_experts(rows * tokens) - reads.spared * isinstance(phase, Draft)
        if phase in reads.budgets and reads.layers:
            positions = machine.sampled_reads(reads.budgets[phase], self.lengths, max(reads.layers), tokens)
        else:
            positions = self._plain_reads if phase == PLAIN else machine.dense_reads(sum(self.lengths), tokens)
        return Cost(fixed, positions * self._position)
