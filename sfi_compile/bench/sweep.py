"""Time a token, sampling included, at several batch sizes and contexts: `sfi_compile.generate` and its baselines."""

import contextlib
import functools
import gc
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from sfi_compile import Config
from sfi_compile.bench import loops
from sfi_compile.bench.dense import DENSE_STEPS, OWN_KERNEL, UNMASKED_SDPA, dense_config
from sfi_compile.bench.models import ModelSource
from sfi_compile.bench.pacing import Pacer, Timing, at_slow_share
from sfi_compile.bench.sizes import Size
from sfi_compile.bench.timing import progress, read_rate
from sfi_compile.bench.workload import WARM_UP_STEPS, Workload
from sfi_compile.instruments import OwnLoop, most_read_whole
from sfi_compile.models.decoder import Decoder

PLAIN, STATIC, TUNED_DENSE = "plain generate()", "static cache, Inductor", "tuned dense"
PAPER, SFI, FLOOR = "paper preset", "SFI", "floor"
COLUMNS = (PLAIN, STATIC, TUNED_DENSE, PAPER, SFI, FLOOR)
_OTHER_SLOW_SHARES = (0.05, 0.25, 0.5)
_TRANSFORMERS_STEPS = 8


@dataclass(frozen=True)
class Sweep:
    source: ModelSource
    model: Any
    text: str
    config: Config
    steps: int
    slow_share: float

    @functools.cached_property
    def read_rate(self) -> float:
        return read_rate(self.model.device)

    def measure(self, size: Size, is_headline: bool) -> dict[str, Any]:
        progress(str(size))
        gc.collect()  # the last size's cache
        read_rate, length = self.read_rate, size.length(positions_for(self.steps))
        workload = Workload(self.source, self.model, self.text, size.batch, size.starts[-1], length)
        position_bytes = workload.cache_bytes / workload.cache.capacity
        timings, extras = self._time_own_loop(workload, size, is_headline)
        if is_headline:
            run = functools.partial(self._time_one_liner, workload, size.starts[-1])
            extras["one_liner"] = _shown(at_slow_share(run, self._share_at(size.starts[-1]), run(0)))
        times = {name: statistics.mean(timing.milliseconds for timing in each) for name, each in timings.items()}
        times[TUNED_DENSE] = min(times[OWN_KERNEL], times[UNMASKED_SDPA])
        starts = size.starts[::-1]
        reads = {
            name: sum(getattr(timing, name) * start for timing, start in zip(timings[SFI], starts, strict=True))
            / sum(starts)
            for name in ("kv_read_share", "bytes_read_share")
        }
        read_bytes = (
            Decoder(self.model).weight_bytes + position_bytes * statistics.mean(starts) * reads["bytes_read_share"]
        )
        times[FLOOR] = read_bytes / read_rate * 1000

        steps = min(self.steps, _TRANSFORMERS_STEPS)
        static = _unless_out_of_memory(
            lambda: [
                loops.time_static_generate(workload, at, Pacer(steps, workload.device)) for at in size.starts[::-1]
            ]
        )
        plain = _unless_out_of_memory(lambda: loops.time_plain_generate(workload, size.starts, steps))
        return {
            **asdict(size),
            "milliseconds": {PLAIN: plain, STATIC: static, **times},
            "slow_share": {name: statistics.mean(each.slow_share for each in timings[name]) for name in (PAPER, SFI)},
            **reads,
            **extras,
        }

    def _time_own_loop(
        self, workload: Workload, size: Size, is_headline: bool
    ) -> tuple[dict[str, list[Timing]], dict[str, Any]]:
        """From the last start to the first, since a run overwrites the positions after its own."""
        loop = OwnLoop(self.model, workload.batch)

        def run(config: Config, start: int, rate: float = 0, sdpa: bool = False) -> Timing:
            # Where SFI skips nothing, the difference is small enough for the number of steps to matter.
            is_brief = config.max_interval == 1 and self._skips_at(start)
            pacer = Pacer(min(self.steps, DENSE_STEPS) if is_brief else self.steps, workload.device, rate)
            config = replace(config, **workload.trigger_option)
            loop.adopt(workload.tokens[:, :start].cpu(), workload.cache)
            return loops.time_own_loop(loop, workload.tokens[:, start:], config, pacer, sdpa)

        shared = ("sink", "recent", "selected", "dense_layers", "compiler")
        paper = Config(preset="paper", **{name: getattr(self.config, name) for name in shared})
        timings: dict[str, list[Timing]] = {name: [] for name in (OWN_KERNEL, UNMASKED_SDPA, PAPER, SFI)}
        extras: dict[str, Any] = {}
        for start in size.starts[::-1]:
            for name, config in ((PAPER, paper), (SFI, self.config)):
                seeded = functools.partial(run, config, start)
                timings[name].append(at_slow_share(seeded, self._share_at(start), unseeded := seeded(0)))
            if is_headline and not extras:
                others = [at_slow_share(seeded, share, unseeded) for share in _OTHER_SLOW_SHARES]
                extras["by_slow_share"] = [_shown(timing) for timing in dict.fromkeys(others)]
            timings[OWN_KERNEL].append(run(dense_config(self.config), start))
            timings[UNMASKED_SDPA].append(run(dense_config(self.config), start, sdpa=True))
        return timings, extras

    def _time_one_liner(self, workload: Workload, start: int, rate: float) -> Timing:
        return loops.time_one_liner(workload, start, Pacer(self.steps, workload.device, rate), self.config)

    def _share_at(self, context: int) -> float:
        """The drift guard never trips while the budget covers the context, so no trips are seeded there."""
        return self.slow_share if self._skips_at(context) else 0

    def _skips_at(self, context: int) -> bool:
        return context > most_read_whole(self.config)


def positions_for(steps: int) -> int:
    return WARM_UP_STEPS + steps + 2


def _shown(timing: Timing) -> dict[str, float]:
    return {"slow_share": timing.slow_share, "milliseconds": timing.milliseconds}


def _unless_out_of_memory(work: Callable[[], list[Timing]]) -> float | None:
    with contextlib.suppress(torch.OutOfMemoryError):
        return statistics.mean(timing.milliseconds for timing in work())
    # Inductor's CUDA graphs do not survive an error in the middle of a recording.
    torch.compiler.reset()
    return None
