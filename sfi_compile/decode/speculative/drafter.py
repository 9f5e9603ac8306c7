"""Exact mode as the loop's strategy: on the host, it plans a round, queues its phases, and learns from its results."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from sfi_compile.backend.lowering import fuses_own_step
from sfi_compile.config import Config
from sfi_compile.decode.engine.replays import Replays, Timings
from sfi_compile.decode.engine.transcript import Taken, Transcript
from sfi_compile.decode.kv_cache.forms import RING_ROOM
from sfi_compile.decode.prompts import Prompt
from sfi_compile.decode.request import Request
from sfi_compile.decode.speculative.costs import DRAFT, Costs, Phase, Reads, draft_configs
from sfi_compile.decode.speculative.lookup import NOTHING, LookUp
from sfi_compile.decode.speculative.phases import Phases
from sfi_compile.decode.speculative.planner import WIDTHS, Planner, RoundPlan
from sfi_compile.decode.speculative.tally import Tally
from sfi_compile.kernels.linear import PROJECTED_ROWS
from sfi_compile.kernels.sampled import reads_for
from sfi_compile.models.decoder import Decoder
from sfi_compile.models.features.experts import copies_experts
from sfi_compile.runtime.state import budget_of

_WIDEST_WITH_EXPERTS = 4  # bounds the memory that their copies take
_RECURRENT_WIDTH = 4  # the only one, since each token has its own part of the graph, and its own copy of the state
_MOST_SKIPPED = 3  # plans in a row, while dense steps keep winning


def drafting_config(config: Config, decoder: Decoder, longest: int) -> Config:
    """The config, made dense if draft steps would read what dense ones do."""
    spec = decoder.spec
    stores = [spec.stores[site.store] for site in spec.sites if site.number not in config.dense_layers]
    windows = [store.window for store in stores if not store.is_latent]
    is_long = longest > min(budget_of(each).most_read_whole for each in draft_configs(config).values())
    draws = is_long and any(longest <= (window or longest) for window in windows)
    return config if draws else replace(config, max_interval=1)


def check_draft_weights(decoder: Decoder, config: Config, rows: int) -> None:
    """Refuses 8-bit drafts where the projection kernel does not run, since only it reads their weights."""
    gpu = decoder.device if decoder.device.type == "cuda" else None
    if not fuses_own_step(config.compiler, gpu) or decoder.embedding.itemsize != 2 or rows > PROJECTED_ROWS:
        needs = f"a 16-bit model on a Hopper GPU, Inductor, and at most {PROJECTED_ROWS} rows"
        raise ValueError(f"draft_weights needs {needs}. Leave it out: the output is the same.")


def _widths_for(decoder: Decoder) -> tuple[int, ...]:
    if decoder.spec.mixers:
        return (_RECURRENT_WIDTH,) if decoder.spec.can_verify else ()
    widest = RING_ROOM if any(store.window for store in decoder.spec.stores) else WIDTHS[-1]
    return tuple(each for each in WIDTHS if each <= (_WIDEST_WITH_EXPERTS if copies_experts(decoder.model) else widest))


class Drafter:
    def __init__(
        self, request: Request, prompts: list[Prompt], phases: Phases, replays: Replays, transcript: Transcript
    ) -> None:
        decoder, config, settings = request.decoder, request.config, request.settings
        self._phases = phases
        self._replays = replays
        self._transcript = transcript
        self._budgets = {draft: budget_of(each) for draft, each in draft_configs(config).items()}
        self.widths = _widths_for(decoder)
        # The drafts decide how logits are rounded, so with a seed they must not depend on timing or on earlier calls.
        self._trusts_clock = settings.seed is None
        planner = phases.planner if self._trusts_clock else None
        self._planner = planner or Planner(Costs(self._reads(decoder), decoder.device.type == "cuda"))
        if self._trusts_clock:
            phases.planner = self._planner
        self._planner.begin_call(max(transcript.left), (config.max_interval or WIDTHS[-1]) - 1)
        # An image's placeholder may lie outside the embedding, and must not be drafted.
        self._lookup = LookUp([prompt.ids.clamp(0, decoder.vocabulary - 1) for prompt in prompts])
        self._tally = Tally(phases.layers)
        # A model that counts on from one length does so for the tokens that are not fed too.
        is_bounded = decoder.spec.needs_length and decoder.position_limit and not decoder.can_pass_last_position
        widest = max(int(prompt.columns[-1]) + 1 - len(prompt) for prompt in prompts)
        self._room = (decoder.position_limit or 0) - widest if is_bounded else math.inf
        self._skips = self._refusals = 0

    def plan(self) -> RoundPlan | None:
        """The next round's plan, or None for dense steps."""
        left, lengths = self._transcript.left, self._transcript.lengths
        self._planner.costs.set_lengths(lengths)
        if self._skips:
            self._skips -= 1
            return None
        if not (widths := [width for width in self.widths if max(lengths) + width <= self._room]):
            return None
        proposals = [self._lookup.propose(row) if count else NOTHING for row, count in enumerate(left)]
        plan = self._planner.plan(left, proposals, widths)
        self._refusals = 0 if plan else self._refusals + 1
        self._skips = min(self._refusals // 2, _MOST_SKIPPED)
        return plan

    def queue(self, plan: RoundPlan) -> Any:
        """Queues a round. Returns what `Phases.verify` does, or in the synchronous loop `Phases.run_densely`."""
        phases, extras, forward = self._phases, self._phases.extras, self._replays.forward
        phases.load(plan)
        if plan.draft_steps:
            if extras.states:
                self._replays.run("save", extras.save)
            step = partial(phases.draft_step, forward, plan.draft)
            self._run(plan.draft, step, plan.draft_steps)
            if extras.states:
                self._replays.run("restore", extras.restore)
        dense_pass = phases.run_densely if phases.is_synchronous else phases.verify
        return self._run(plan.width, partial(dense_pass, forward, plan.width))

    def count(
        self, plan: RoundPlan | None, taken: list[Taken], timings: Timings, lengths: list[int], left: list[int]
    ) -> None:
        """Learns from a round, and counts it. `lengths` and `left` are the transcript's before the round."""
        for phase, seconds in timings:
            self._planner.costs.note(phase, seconds if self._trusts_clock else None)
        self._planner.acceptance.fade(max(each.number for each in taken))
        if plan is not None:
            still_left = max(count - each.number for count, each in zip(left, taken, strict=True))
            self._planner.learn(plan, [each.accepted for each in taken], max(left) - still_left)
        self._tally.add_round(plan, self._budgets[plan.draft if plan else DRAFT], taken, lengths)

    def extend(self, taken: list[Taken]) -> None:
        for row, each in enumerate(taken):
            if each.tokens:
                self._lookup.extend(row, each.tokens)

    def _reads(self, decoder: Decoder) -> Reads:
        stores = [decoder.spec.stores[site.store] for site in decoder.spec.sites]
        longest = max(self._transcript.lengths)
        position = sum(each.position_bytes for each in stores if longest < (each.window or math.inf))
        weights = decoder.weight_bytes
        budgets = {draft: reads_for(budget, longest) for draft, budget in self._budgets.items()}
        return Reads(weights, 0 if self._phases.weights is None else weights // 2, position, budgets)

    def _run(self, phase: Phase, work: Callable[[], Any], times: int = 1) -> Any:
        with self._replays.timing(phase):
            return [self._replays.run(phase, work) for _ in range(times)][-1]
