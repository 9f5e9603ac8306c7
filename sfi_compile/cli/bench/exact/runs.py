"""Exact mode and tuned dense on a cache that already holds the prompts. Neither ends early."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sfi_compile.cli.bench import loops
from sfi_compile.cli.bench.dense import DENSE_STEPS, dense_config, switch_to_sdpa
from sfi_compile.cli.bench.pacing import Pacer
from sfi_compile.cli.bench.timing import wall_seconds
from sfi_compile.config import Config
from sfi_compile.decode.cache import Cache
from sfi_compile.decode.exact.costs import Part
from sfi_compile.decode.exact.loop import ExactLoop
from sfi_compile.decode.exact.planner import RoundPlan
from sfi_compile.decode.loop import Loop
from sfi_compile.decode.models import Decoder
from sfi_compile.decode.settings import Settings
from sfi_compile.reporting import report

DRAFTED = 7  # tokens a round where the draft length is fixed, so that eight are verified


class FixedDrafts(ExactLoop):
    """Every row drafts by fast steps, as many as `width` allows, for a number of rounds. Nothing is looked up."""

    def __init__(self, *arguments: Any, width: int, rounds: int) -> None:
        super().__init__(*arguments)
        self._width, self._rounds = width, rounds
        self.accepted: list[int] = []  # of each whole draft
        self.written: list[int] = []  # by the first row
        self.seconds: dict[Part, list[float]] = defaultdict(list)
        self.round_ends: list[float] = []

    def run(self) -> "FixedDrafts":
        with self:
            for step in self.steps():
                self.written.append(int(step.tokens[0]))
                if len(self.round_ends) > self._rounds:
                    break
        return self

    def choose_plan(self) -> RoundPlan:
        super().choose_plan()  # so that its time counts
        counts = [max(min(self._width, left) - 1, 0) * self.has_evidence for left in self.transcript.left]
        return RoundPlan(self._width, counts, [count > 0 for count in counts], [[] for _ in counts])

    def note_time(self, part: Part, seconds: float | None) -> None:
        self.seconds[part] += [] if seconds is None else [seconds]

    def count(self, plan: RoundPlan | None, results: list[list[int]]) -> None:
        super().count(plan, results)
        counts = plan.counts if plan else []
        self.accepted += [row[1] for row, count in zip(results, counts, strict=True) if count == self._width - 1]
        self.round_ends.append(time.perf_counter())


@dataclass(frozen=True)
class Prompted:
    decoder: Decoder
    cache: Cache
    ids: Tensor  # [B, T], on the CPU
    first_logits: Tensor
    config: Config
    samples: bool = True

    def with_fixed_drafts(self, new_tokens: int, width: int = DRAFTED + 1, rounds: int | None = None) -> FixedDrafts:
        return FixedDrafts(*self._arguments(self.config, new_tokens), width=width, rounds=rounds or new_tokens).run()

    def exact(self, new_tokens: int) -> dict[str, Any]:
        """From the prompt's logits to the last token, so warming up and capturing count."""

        def run() -> None:
            with ExactLoop(*self._arguments(self.config, new_tokens)) as loop:
                _exhaust(loop.steps())

        with report() as counts:
            seconds = wall_seconds(run, self.decoder.device)
        shown = ("acceptance_rate", "tokens_per_round", "slow_share")
        return {"milliseconds": seconds / (new_tokens - 1) * 1000, **{name: getattr(counts, name) for name in shown}}

    def dense_steps(self, steps: int = DENSE_STEPS) -> dict[bool, float]:
        """Milliseconds a step on SDPA (True) and on our kernel."""
        config, context, times = dense_config(self.config), self.ids.shape[1], {}
        for sdpa in (False, True):
            pacer = Pacer(steps, self.decoder.device)
            tokens = torch.cat([self.ids, self.ids[:, -1:].expand(-1, pacer.calls)], 1).to(self.decoder.device)
            times[sdpa] = loops.time_own_loop(
                self.decoder, self.cache, tokens, context, config, pacer, sdpa
            ).milliseconds
        return times

    def dense(self, new_tokens: int, sdpa: bool) -> float:
        """Milliseconds a token, timed as `exact` is."""

        def run() -> None:
            with Loop(*self._arguments(dense_config(self.config), new_tokens)) as loop:
                if sdpa:
                    loop.forward(loop.tokens, loop.lengths, loop.running)
                    switch_to_sdpa(loop.forward.states, self.ids.shape[1])
                _exhaust(loop.steps())

        return wall_seconds(run, self.decoder.device) / (new_tokens - 1 + sdpa) * 1000

    def _arguments(self, config: Config, new_tokens: int) -> tuple[Decoder, Cache, Config, Settings, Tensor, Tensor]:
        self.cache.held = list(self.ids)
        # An end that never comes, so that its bookkeeping is timed too. A seed would turn the loop's clock off.
        settings = Settings(max_new_tokens=new_tokens, eos_token_ids=(self.decoder.vocabulary,), **loops.SAMPLING)
        settings = replace(settings, do_sample=self.samples)
        torch.manual_seed(0)
        return self.decoder, self.cache, config, settings, self.ids, self.first_logits


def median_milliseconds(seconds: Iterable[float]) -> float:
    return statistics.median(seconds) * 1000


def _exhaust(steps: Iterable[Any]) -> None:
    for _ in steps:
        pass
