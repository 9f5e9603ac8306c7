"""Times a run of decode steps from inside any loop, and sets their slow share."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor

from sfi_compile import report
from sfi_compile.bench.timing import idle_time
from sfi_compile.bench.workload import WARM_UP_STEPS

_CALIBRATION_ROUNDS = 6
_SHARE_TOLERANCE = 0.003


@dataclass(frozen=True)
class Timing:
    milliseconds: float  # a step
    slow_share: float
    kv_read_share: float
    bytes_read_share: float
    trip_rate: float


class Pacer:
    """The loop calls `before_step` `calls` times. The last call only stops the clock."""

    timing: Timing
    first_steps_seconds: float  # of two: one reads everything, and the next makes any sketch

    def __init__(self, steps: int, device: torch.device, trip_rate: float = 0) -> None:
        self.calls = WARM_UP_STEPS + steps + 1
        self.step = -1
        self._steps, self._device, self._trip_rate = steps, device, trip_rate
        self._trips: list[tuple[Tensor, Tensor]] = []
        self._counting = ExitStack()

    def before_step(self, forced: Sequence[Tensor] = ()) -> None:
        """`forced` holds each state's flags, which make a head go slow."""
        self.step += 1
        if self.step == 0:
            self._start = idle_time(self._device)
        if self.step == 1:  # the first step has made the states
            generator = torch.Generator().manual_seed(0)
            for flags in forced:
                flags.zero_()
                if self._trip_rate:
                    draws = torch.rand(self.calls, *flags.shape, generator=generator)
                    self._trips.append((flags, (draws < self._trip_rate).to(flags)))
        for flags, trips in self._trips:
            flags.copy_(trips[self.step])
        if self.step == 2:
            self.first_steps_seconds = idle_time(self._device) - self._start
        if self.step == WARM_UP_STEPS:
            self._counts = self._counting.enter_context(report())
            self._start = idle_time(self._device)
        if self.step == self.calls - 1:
            milliseconds = (idle_time(self._device) - self._start) / self._steps * 1000
            self._counting.close()
            shares = self._counts.slow_share, self._counts.kv_read_share, self._counts.bytes_read_share
            self.timing = Timing(milliseconds, *shares, self._trip_rate)


def at_slow_share(run: Callable[[float], Timing], share: float, unseeded: Timing) -> Timing:
    """Seeded trips reset ages and so shift the schedule, which is why their rate is found by trial."""
    timing = unseeded
    for _ in range(_CALIBRATION_ROUNDS if unseeded.slow_share < share else 0):
        gained = timing.slow_share - unseeded.slow_share
        gain = gained / timing.trip_rate if timing.trip_rate else 1 - unseeded.slow_share
        timing = run((share + _SHARE_TOLERANCE / 2 - unseeded.slow_share) / max(gain, 0.1))
        if share <= timing.slow_share <= share + _SHARE_TOLERANCE:
            break
    return timing
