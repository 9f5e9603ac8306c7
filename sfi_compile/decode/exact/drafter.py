"""Exact mode as the loop's strategy: on the host, it plans a round, queues its parts, and learns from its results."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from sfi_compile.config import Config, with_top_k
from sfi_compile.decode.exact.costs import DRAFT, SELECT, Costs, Part
from sfi_compile.decode.exact.lookup import LookUp, Proposal
from sfi_compile.decode.exact.parts import Parts
from sfi_compile.decode.exact.planner import WIDTHS, Planner, RoundPlan
from sfi_compile.decode.exact.tally import Tally
from sfi_compile.decode.forward import Forward
from sfi_compile.decode.prompts import Prompt
from sfi_compile.decode.replays import Replays, Timings
from sfi_compile.decode.settings import Settings
from sfi_compile.decode.transcript import Taken, Transcript
from sfi_compile.kernels.step import Policy
from sfi_compile.kernels.verification import MOST_QUERIES
from sfi_compile.models.decoder import Decoder

_WIDEST_WITH_EXPERTS = 4  # bounds the memory that their copies take
_RECURRENT_WIDTH = 4  # the only one, since each token has its own part of the graph, and its own copy of the state


def drafting_config(config: Config, decoder: Decoder, longest: int) -> Config:
    """With no fast steps where they would cost what dense ones do."""
    config, anatomy = with_top_k(config), decoder.anatomy
    windows = [anatomy.stores[site.store].window for site in anatomy.sites if site.number not in config.dense_layers]
    selects = longest > Policy.of(config).budget and any(longest <= (window or longest) for window in windows)
    return config if selects else replace(config, max_interval=1)


def _widths_for(decoder: Decoder) -> tuple[int, ...]:
    if decoder.anatomy.mixers:
        return (_RECURRENT_WIDTH,) if decoder.anatomy.can_verify else ()
    return tuple(each for each in WIDTHS if each <= _WIDEST_WITH_EXPERTS) if decoder.copies_experts else WIDTHS


class Drafter:
    def __init__(
        self,
        decoder: Decoder,
        prompts: list[Prompt],
        config: Config,
        settings: Settings,
        parts: Parts,
        forward: Forward,
        replays: Replays,
        transcript: Transcript,
        fixed_width: int | None,
    ) -> None:
        self.parts, self._forward, self._replays, self.transcript = parts, forward, replays, transcript
        self._on_gpu, self._fixed_width, budget = decoder.device.type == "cuda", fixed_width, Policy.of(config).budget
        stores = [decoder.anatomy.stores[site.store] for site in decoder.anatomy.sites]
        position_bytes = sum(
            each.position_bytes for each in stores if max(transcript.lengths) < (each.window or math.inf)
        )
        # The drafts decide how logits are rounded, so with a seed they must not depend on timing.
        self._costs = Costs(decoder.weight_bytes, position_bytes, budget, self._on_gpu, settings.seed is None)
        self._widths = _widths_for(decoder)
        self._planner = Planner(self._costs, min(config.max_interval, MOST_QUERIES) - 1, self._widths)
        self._lookup, self._tally = LookUp([prompt.ids.tolist() for prompt in prompts]), Tally(parts.layers, budget)
        # A model that counts on from one length does so for the tokens that are not fed too.
        is_bounded = decoder.anatomy.needs_length and decoder.position_limit and not decoder.can_pass_last_position
        widest = max(int(prompt.columns[-1]) + 1 - len(prompt) for prompt in prompts)
        self._most_length = (decoder.position_limit or 0) - widest - MOST_QUERIES if is_bounded else math.inf
        self.has_evidence = self._has_selected = False

    def warm_up(self) -> None:
        if self._widths:
            self.parts.warm_up(self._forward, self._widths[0])

    def plan(self) -> RoundPlan | None:
        """None for dense steps."""
        left = self.transcript.left
        self._costs.set_lengths(self.transcript.lengths)
        if not self._widths or max(self.transcript.lengths) > self._most_length:
            return None
        proposals = [
            self._lookup.propose(row, MOST_QUERIES - 1) if count else Proposal([], []) for row, count in enumerate(left)
        ]
        plan = self._planner.plan(left, proposals, self.has_evidence)
        if self._fixed_width is None:
            return plan
        counts = [max(min(self._fixed_width, count) - 1, 0) * self.has_evidence for count in left]
        return RoundPlan(self._fixed_width, counts, [count > 0 for count in counts], [[] for _ in counts])

    def queue(self, plan: RoundPlan) -> Any:
        """Returns what `Parts.verify` does, or in lockstep `Parts.run_densely`."""
        parts, extras = self.parts, self.parts.extras
        parts.load(plan)
        if plan.draft_steps:
            if not self._has_selected:
                self._run(SELECT, parts.select)
            if extras.states:
                self._replays.run("save", extras.save)
            self._run(DRAFT, partial(parts.draft_step, self._forward), plan.draft_steps)
            if extras.states:
                self._replays.run("restore", extras.restore)
        dense_pass = parts.run_densely if parts.in_lockstep else parts.verify
        return self._run(plan.width, partial(dense_pass, self._forward, plan.width))

    def look_ahead(self, plan: RoundPlan) -> None:
        """The next round will probably draft too, and the Selector keeps a GPU busy while the host plans it."""
        self.has_evidence, self._has_selected = True, self._on_gpu and plan.draft_steps > 0
        if self._has_selected:
            self._run(SELECT, self.parts.select)

    def count(self, plan: RoundPlan | None, taken: list[Taken], timings: Timings, lengths: list[int]) -> None:
        """`lengths` are the transcript's before the round."""
        for part, seconds in timings:
            self._costs.note(part, seconds)
        self._planner.acceptance.fade(max(each.number for each in taken))
        for row, ((number, accepted, _), length) in enumerate(zip(taken, lengths, strict=True)):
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
