"""Exact mode as the loop's strategy: on the host, it plans a round, queues its parts, and learns from its results."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from sfi_compile.config import Config, with_top_k
from sfi_compile.decode.cache import Cache
from sfi_compile.decode.exact.costs import DRAFT, SELECT, Costs, Part
from sfi_compile.decode.exact.lookup import LookUp, Proposal
from sfi_compile.decode.exact.parts import Parts
from sfi_compile.decode.exact.planner import Planner, RoundPlan
from sfi_compile.decode.exact.tally import Tally
from sfi_compile.decode.forward import Forward
from sfi_compile.decode.replays import Replays, Timings
from sfi_compile.decode.rounds import Outcome
from sfi_compile.decode.settings import Settings
from sfi_compile.decode.transcript import Taken, Transcript
from sfi_compile.kernels.step import Policy
from sfi_compile.kernels.verification import MOST_QUERIES
from sfi_compile.models.decoder import Decoder

_WIDEST_WITH_EXPERTS = 4  # bounds the memory that their copies take


def drafting_config(config: Config, cache: Cache, settings: Settings) -> Config:
    """With no fast steps where they would cost what dense ones do."""
    config = with_top_k(config)
    outgrows = max(map(len, cache.held)) + settings.max_new_tokens > Policy.of(config).budget
    return config if outgrows and len(config.dense_layers) < len(cache.keys) else replace(config, max_interval=1)


class Drafter:
    def __init__(
        self,
        decoder: Decoder,
        cache: Cache,
        config: Config,
        settings: Settings,
        parts: Parts,
        forward: Forward,
        replays: Replays,
        transcript: Transcript,
        fixed_width: int | None,
    ) -> None:
        self._parts, self._forward, self._replays, self.transcript = parts, forward, replays, transcript
        self._on_gpu, self._fixed_width, budget = decoder.device.type == "cuda", fixed_width, Policy.of(config).budget
        position_bytes = sum(each[0, :, 0].nbytes for each in (*cache.keys, *cache.values))
        # Which tokens a seed gives depends on the drafts, so they must not depend on timing.
        self._costs = Costs(decoder.weight_bytes, position_bytes, budget, self._on_gpu, settings.seed is None)
        widest = _WIDEST_WITH_EXPERTS if decoder.copies_experts else MOST_QUERIES
        self._planner = Planner(self._costs, min(config.max_interval, MOST_QUERIES) - 1, widest)
        self._lookup, self._tally = LookUp([held.tolist() for held in cache.held]), Tally(parts.layers, budget)
        self.has_evidence = self._has_selected = False

    def warm_up(self) -> None:
        self._parts.warm_up(self._forward)

    def plan(self) -> RoundPlan | None:
        """None for dense steps."""
        left = self.transcript.left
        self._costs.set_lengths(self.transcript.lengths)
        proposals = [
            self._lookup.propose(row, MOST_QUERIES - 1) if count else Proposal([], []) for row, count in enumerate(left)
        ]
        plan = self._planner.plan(left, proposals, self.has_evidence)
        if self._fixed_width is None:
            return plan
        counts = [max(min(self._fixed_width, count) - 1, 0) * self.has_evidence for count in left]
        return RoundPlan(self._fixed_width, counts, [count > 0 for count in counts], [[] for _ in counts])

    def queue(self, plan: RoundPlan) -> Outcome:
        self._parts.load(plan)
        if plan.draft_steps:
            if not self._has_selected:
                self._run(SELECT, self._parts.select)
            self._run(DRAFT, partial(self._parts.draft_step, self._forward), plan.draft_steps)
        return self._run(plan.width, partial(self._parts.verify, self._forward, plan.width))

    def look_ahead(self, plan: RoundPlan) -> None:
        """The next round will probably draft too, and the Selector keeps a GPU busy while the host plans it."""
        self.has_evidence, self._has_selected = True, self._on_gpu and plan.draft_steps > 0
        if self._has_selected:
            self._run(SELECT, self._parts.select)

    def count(self, plan: RoundPlan | None, taken: list[Taken], timings: Timings) -> None:
        """Before the transcript gets the round's tokens."""
        for part, seconds in timings:
            self._costs.note(part, seconds)
        self._planner.acceptance.fade(max(each.number for each in taken))
        for row, ((number, accepted, _), length) in enumerate(zip(taken, self.transcript.lengths, strict=True)):
            drafted, by_model = (plan.counts[row], plan.by_model[row]) if plan else (0, False)
            if by_model:
                self._planner.acceptance.note(accepted, accepted < drafted)
            if number:
                self._tally.add_row(length, drafted * by_model, drafted, min(accepted, number), number)
        self._tally.close_round(1 + plan.draft_steps if plan else 1)

    def extend(self, taken: list[Taken]) -> None:
        for row, each in enumerate(taken):
            if each.tokens:
                self._lookup.extend(row, each.tokens)

    def _run(self, part: Part, work: Callable[[], Any], times: int = 1) -> Any:
        with self._replays.timing(part):
            return [self._replays.run(part, work) for _ in range(times)][-1]
