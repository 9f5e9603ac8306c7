"""Exact mode and tuned dense on a cache that already holds the prompts. Neither ends early."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from sfi_compile import Config, report
from sfi_compile.bench import loops
from sfi_compile.bench.dense import DENSE_STEPS, dense_config, sdpa_over
from sfi_compile.bench.pacing import Pacer
from sfi_compile.bench.timing import wall_seconds
from sfi_compile.instruments import Hooks, OwnLoop, Settings

LOOP, WITH_DRAFT_WEIGHTS = "loop", "loop_with_draft_weights"
_GPU_CALLS = 3
DRAFTED = 7  # tokens a round where the draft length is fixed, so that eight are verified


@dataclass
class FixedDrafts:
    """What came of rounds in which every row takes draft steps, and nothing is looked up."""

    accepted: list[int] = field(default_factory=list)  # of each whole draft
    written: list[torch.Tensor] = field(default_factory=list)  # columns
    seconds: dict[Any, list[float]] = field(default_factory=lambda: defaultdict(list))  # by part
    round_ends: list[float] = field(default_factory=list)

    def note(self, plan: Any, taken: list[Any], timings: list[tuple[Any, float | None]]) -> None:
        for part, seconds in timings:
            self.seconds[part] += [] if seconds is None else [seconds]
        self.accepted += [
            row.accepted for row, count in zip(taken, plan.counts, strict=True) if count == plan.width - 1
        ]
        self.round_ends.append(time.perf_counter())


@dataclass(frozen=True)
class Prompted:
    loop: OwnLoop
    config: Config
    samples: bool = True

    def with_fixed_drafts(self, new_tokens: int, width: int = DRAFTED + 1, rounds: int | None = None) -> FixedDrafts:
        run = FixedDrafts()
        hooks = Hooks(after_round=run.note, draft_width=width)
        with closing(self.loop.decode(self.config, self._settings(new_tokens, exact=True), hooks)) as columns:
            for column in columns:
                run.written.append(column.tokens)
                if len(run.round_ends) > (rounds or new_tokens):
                    break
        return run

    def loops(self, new_tokens: int, draft_weights: str | None) -> dict[str, dict[str, Any]]:
        """The whole of exact mode, and again with any `draft_weights`."""
        loops = {LOOP: self._exact(new_tokens, None)}
        if draft_weights:
            loops[WITH_DRAFT_WEIGHTS] = {**self._exact(new_tokens, draft_weights), "bytes": self.loop.draft_bytes}
        return loops

    def _exact(self, new_tokens: int, draft_weights: str | None) -> dict[str, Any]:
        """On a GPU, the median of several calls, after one that compiles and captures."""
        runs, on_gpu = [], self.loop.decoder.device.type == "cuda"
        for seed in range(1 + _GPU_CALLS * on_gpu):
            settings = replace(self._settings(new_tokens, exact=True, seed=seed), draft_weights=draft_weights)
            with report() as counts:
                milliseconds = self._time(self.config, settings, Hooks())
            shown = ("acceptance_rate", "tokens_per_round", "slow_share")
            runs.append({"milliseconds": milliseconds, **{name: getattr(counts, name) for name in shown}})
        times = [run["milliseconds"] for run in runs]
        return {**runs[times.index(statistics.median_low(times[on_gpu:]))], "milliseconds_by_call": times}

    def dense(self, new_tokens: int, sdpa: bool) -> float:
        hooks = Hooks(attend=sdpa_over(self.loop.ids.shape[1]) if sdpa else None)
        self._time(dense_config(self.config), self._settings(new_tokens, exact=False), hooks)  # captures
        return self._time(dense_config(self.config), self._settings(new_tokens, exact=False), hooks)

    def dense_steps(self, steps: int = DENSE_STEPS) -> dict[bool, float]:
        """Milliseconds a step on SDPA (True) and on our kernel."""
        config, device, times = dense_config(self.config), self.loop.decoder.device, {}
        for sdpa in (False, True):
            pacer = Pacer(steps, device)
            text = self.loop.ids[:, -1:].expand(-1, pacer.calls).to(device)
            times[sdpa] = loops.time_own_loop(self.loop, text, config, pacer, sdpa).milliseconds
        return times

    def _time(self, config: Config, settings: Settings, hooks: Hooks) -> float:
        """Milliseconds a token from the prompt's logits to the last token, with any warming up and capturing."""
        seconds = wall_seconds(lambda: list(self.loop.decode(config, settings, hooks)), self.loop.decoder.device)
        return seconds / (settings.max_new_tokens - 1) * 1000

    def _settings(self, new_tokens: int, exact: bool, seed: int = 0) -> Settings:
        torch.manual_seed(seed)  # a seed in the settings would turn the loop's clock off
        return replace(loops.sampling(new_tokens), do_sample=self.samples, exact=exact)


def median_milliseconds(seconds: Iterable[float]) -> float:
    return statistics.median(seconds) * 1000
