"""Chooses each request's draft length in exact mode, from its own acceptance rate, as in ASPIRE.

Time is counted in bytes read. So the choice needs no clock, and the scheduler makes it without waiting for the device.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sfi_compile.config import Config
from sfi_compile.decode.speculative.rates import Rate
from sfi_compile.runtime.state import budget_of, fast_reads

_PRIOR = 0.9
_LEAST_GAIN = 1.08  # over dense steps
# As timed on an H100.
_SAMPLED_SLOWNESS = 1.5  # of a byte that a sampled step reads, beside one of dense attention
_DOUBLING_TOKENS = 300  # of a pass, at which its products take as long as reading the weights


class Costs(NamedTuple):
    """One worker's bytes. All but the first are for each position."""

    weights: int
    sampled: int  # K and V, in the layers that drafts sample
    sketch: int
    dense: int  # K and V in the others


class Planner:
    def __init__(self, config: Config, costs: Costs, lengths: Sequence[int]) -> None:
        """`lengths` are those of the drafts that have CUDA graphs, rising from 0."""
        self._config, self._costs, self._lengths = config, costs, np.array(lengths)
        self._most_read_whole = budget_of(config).most_read_whole
        self._rates: dict[str, Rate] = {}

    def note(self, name: str, drafted: int, accepted: int) -> None:
        if (rate := self._rates.get(name)) is not None:
            rate.fade(accepted + 1)
            rate.note(accepted, int(accepted < drafted))

    def forget(self, name: str) -> None:
        self._rates.pop(name, None)

    def plan(self, rows: Mapping[str, tuple[int, int]]) -> tuple[int, dict[str, int]]:
        """The places to verify in every row, and the drafts' lengths. A row is its length and its longest draft."""
        costs, count = self._costs, len(rows)
        able = {name: row for name, row in rows.items() if row[0] > self._most_read_whole and row[1] > 0}
        if not able:
            return 0, {}
        (lengths, most), places = np.array(list(able.values()), dtype=float).T, np.arange(1, self._lengths[-1] + 1)
        rates = np.array([self._rates.setdefault(name, Rate(_PRIOR)).value for name in able])
        chances = rates[:, None] ** places * (places <= most[:, None])
        drawn = np.array([fast_reads(self._config, int(each)) for each in lengths])
        own = _SAMPLED_SLOWNESS * (costs.sketch * lengths + costs.sampled * drawn) + costs.dense * lengths
        attention = (costs.sampled + costs.dense) * sum(length for length, _ in rows.values())
        verifying = costs.weights * (1 + count * (self._lengths + 1) / _DOUBLING_TOKENS) + attention

        # A row drafts on while its next token is likelier to stand than the batch is to make one in that time.
        speed = dense_speed = count / verifying[0]
        for _ in range(3):
            drafts = chances > speed * own[:, None]
            steps = costs.weights * drafts.any(0) + own @ drafts
            tokens, spent = (np.append(0, each.cumsum())[self._lengths] for each in ((chances * drafts).sum(0), steps))
            speeds = (count + tokens) / (verifying + spent)
            speed, best = speeds.max(), int(self._lengths[speeds.argmax()])
        if speed < _LEAST_GAIN * dense_speed:
            return 0, {}
        return best, dict(zip(able, drafts[:, :best].sum(1).tolist(), strict=True))
