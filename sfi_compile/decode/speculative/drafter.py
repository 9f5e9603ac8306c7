"""Speculation as the loop's strategy: on the host, it plans a round, queues its phases, and learns from its results."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from sfi_compile.backend.lowering import fuses_own_step
from sfi_compile.config import Config
from sfi_compile.decode.engine.replays import Replays, Timings
from sfi_compile.decode.engine.transcript import Progress, Taken, Transcript
from sfi_compile.decode.kv_cache.forms import RING_ROOM
from sfi_compile.decode.prompts import Prompt
from sfi_compile.decode.request import Request
from sfi_compile.decode.settings import Settings
from sfi_compile.decode.speculative.costs import Costs, Draft, Phase, Reads, Verification, draft_configs, machine_of
from sfi_compile.decode.speculative.gains import Facts
from sfi_compile.decode.speculative.phases import Phases
from sfi_compile.decode.speculative.planner import WIDTHS, Planner, RoundPlan
from sfi_compile.decode.speculative.tally import Tally
from sfi_compile.kernels.linear import PROJECTED_ROWS
from sfi_compile.models.decoder import Decoder
from sfi_compile.runtime.state import budget_of

_WIDEST_WITH_EXPERTS = 4  # bounds the memory that their copies take
_MOST_8_BIT_GUESSERS = 4  # rows; with more tokens than theirs, 8-bit projections are slower than 16-bit ones
_RECURRENT_WIDTH = 4  # the only one, since each token has its own part of the graph, and its own copy of the state


def drafting_config(config: Config, decoder: Decoder, longest: int) -> Config:
    """Exact mode's config, made dense if draft steps would read what dense ones do."""
    spec = decoder.spec
    stores = [spec.stores[site.store] for site in spec.sites if site.number not in config.dense_layers]
    windows = [store.window for store in stores if not store.is_latent]
    is_long = longest > min(budget_of(own, each.width).most_read_whole for each, own in draft_configs(config).items())
    draws = is_long and any(longest <= (window or longest) for window in windows)
    return config if draws else replace(config, max_interval=1)


def check_drafts(decoder: Decoder, config: Config, settings: Settings, rows: int) -> None:
    if settings.drafts and not settings.exact and config.method == "slow-fast":
        raise ValueError("drafts=True does not go with the paper's method, which selects for one token a step.")
    gpu = decoder.device if decoder.device.type == "cuda" else None
    # Only the projection kernel reads 8-bit drafts' weights.
    projects = fuses_own_step(config.compiler, gpu) and decoder.embedding.itemsize == 2 and rows <= PROJECTED_ROWS
    if settings.draft_weights and not projects:
        needs = f"a 16-bit model on a Hopper GPU, Inductor, and at most {PROJECTED_ROWS} rows"
        raise ValueError(f"draft_weights needs {needs}. Leave it out: the output is the same.")


def _widths_for(decoder: Decoder) -> tuple[int, ...]:
    if decoder.spec.mixers:
        return (_RECURRENT_WIDTH,) if decoder.spec.can_verify else ()
    widest = RING_ROOM if any(store.window for store in decoder.spec.stores) else WIDTHS[-1]
    return tuple(each for each in WIDTHS if each <= (_WIDEST_WITH_EXPERTS if decoder.experts.are_copied else widest))


class Drafter:
    def __init__(
        self, request: Request, prompts: list[Prompt], phases: Phases, replays: Replays, transcript: Transcript
    ) -> None:
        decoder, config, settings = request.decoder, request.config, request.settings
        self._phases = phases
        self._replays = replays
        self._transcript = transcript
        self._budgets = phases.layers.budgets
        self.widths = _widths_for(decoder)
        choices = (Verification(width, is_sampled) for width in self.widths for is_sampled in (True, False))
        self._choices = [each for each in choices if each in self._budgets or not each.is_sampled]
        # The drafts decide how logits are rounded, so with a seed they must not depend on timing or on earlier calls.
        self._trusts_clock = settings.seed is None
        planner = phases.planner if self._trusts_clock else None
        self._planner = planner or Planner(Costs(self._reads(decoder), machine_of(decoder.device)))
        if self._trusts_clock:
            phases.planner = self._planner
        may_guess = phases.paths is not None and (phases.weights is None or len(prompts) <= _MOST_8_BIT_GUESSERS)
        drafts = [each for each in self._budgets if isinstance(each, Draft) and (each.width == 1 or may_guess)]
        self._planner.begin_call(transcript.left, drafts, (config.max_interval or WIDTHS[-1]) - 1)
        # An image's placeholder may lie outside the embedding, and must not be drafted.
        phases.begin([prompt.ids.clamp(0, decoder.vocabulary - 1) for prompt in prompts])
        self._matched = [0] * len(prompts)
        self._tally = Tally(phases.layers, config.method, settings.exact)
        # A model that counts on from one length does so for the tokens that are not fed too.
        is_bounded = decoder.spec.needs_length and decoder.position_limit and not decoder.can_pass_last_position
        widest = max(int(prompt.columns[-1]) + 1 - len(prompt) for prompt in prompts)
        self._room = (decoder.position_limit or 0) - widest if is_bounded else math.inf

    def plan(self, plain_reads: float, queued: int) -> RoundPlan | None:
        """The next round's plan, or None for plain steps, whose attention costs so much.

        Rounds that are not yet known may have given each row up to `queued` tokens.
        """
        lengths = self._transcript.lengths
        self._planner.costs.set_lengths(lengths, plain_reads)
        choices = [
            each
            for each in self._choices
            if max(lengths) + queued + each.width <= self._room
            and (not each.is_sampled or max(lengths) > self._budgets[each].most_read_whole)
        ]
        return self._planner.plan(self._transcript.left, self._matched, choices) if choices else None

    def queue(self, plan: RoundPlan, verification: Callable[..., Any]) -> Any:
        """Queues any draft steps, and then that method of `Phases`, whose result it returns."""
        phases, extras, forward = self._phases, self._phases.extras, self._replays.forward
        if plan.draft_steps:
            phases.set_quotas(list(plan.quotas))
            if extras.states:
                self._replays.run("save", extras.save)
            self._run(plan.draft, partial(phases.draft_step, forward, plan.draft), plan.draft_steps)
            if extras.states:
                self._replays.run("restore", extras.restore)
        return self._run(plan.verification, partial(verification, phases, forward, plan.verification))

    def facts(self, has_looked: bool = False) -> Tensor:
        """What `count` needs from the device, as of the work that is queued."""
        if not has_looked:
            self._replays.run("look", self._phases.look)
        return self._phases.facts

    def count(
        self, plan: RoundPlan | None, taken: list[Taken], facts: list[Any], timings: Timings, before: Progress
    ) -> None:
        """Learns from a round, and counts it."""
        for phase, seconds in timings:
            self._planner.costs.note(phase, seconds if self._trusts_clock else None)
        by_row = [Facts(*each) if plan else Facts(each[0], 0, 0, 0) for each in zip(*facts, strict=True)]
        self._matched = [each.matched for each in by_row]
        self._planner.learn(plan, taken, by_row, before.left)
        self._tally.add_round(plan, taken, by_row, before.lengths)

    def _reads(self, decoder: Decoder) -> Reads:
        stores = [decoder.spec.stores[site.store] for site in decoder.spec.sites]
        longest = max(self._transcript.lengths)
        layers = [each.position_bytes for each in stores if longest < (each.window or math.inf)]
        weights, experts = decoder.weight_bytes, decoder.experts
        spared = 0 if self._phases.weights is None else (weights - experts.routed_bytes) // 2
        return Reads(weights, spared, layers, self._budgets, experts.routed_bytes, experts.all_bytes)

    def _run(self, phase: Phase, work: Callable[[], Any], times: int = 1) -> Any:
        with self._replays.timing(phase):
            return [self._replays.run(phase, work) for _ in range(times)][-1]
