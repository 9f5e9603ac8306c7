"""Speculation as the loop's strategy: on the host, it plans a round, queues its phases, and learns from its results."""

import math
import time
from collections.abc import Callable, Sequence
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
from sfi_compile.decode.settings import Settings
from sfi_compile.decode.speculative.costs import CPU, DRAFT, GPU, Costs, Phase, Reads, Verification, draft_configs
from sfi_compile.decode.speculative.lookup import LookUp
from sfi_compile.decode.speculative.phases import Phases
from sfi_compile.decode.speculative.planner import WIDTHS, Planner, RoundPlan
from sfi_compile.decode.speculative.recycled import CONTEXT, Context, Recycled
from sfi_compile.decode.speculative.tally import Tally
from sfi_compile.decode.speculative.tree import Tree
from sfi_compile.kernels.linear import PROJECTED_ROWS
from sfi_compile.models.decoder import Decoder
from sfi_compile.runtime.state import budget_of

_WIDEST_WITH_EXPERTS = 4  # bounds the memory that their copies take
_RECURRENT_WIDTH = 4  # the only one, since each token has its own part of the graph, and its own copy of the state
_MOST_SKIPPED = 3  # plans in a row, while plain steps keep winning


def drafting_config(config: Config, decoder: Decoder, longest: int) -> Config:
    """Exact mode's config, made dense if draft steps would read what dense ones do."""
    spec = decoder.spec
    stores = [spec.stores[site.store] for site in spec.sites if site.number not in config.dense_layers]
    windows = [store.window for store in stores if not store.is_latent]
    is_long = longest > min(budget_of(each).most_read_whole for each in draft_configs(config).values())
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
        self._planner = planner or Planner(Costs(self._reads(decoder), GPU if decoder.device.type == "cuda" else CPU))
        if self._trusts_clock:
            phases.planner = self._planner
        self._planner.begin_call(transcript.left, (config.max_interval or WIDTHS[-1]) - 1 if settings.exact else 0)
        # An image's placeholder may lie outside the embedding, and must not be drafted.
        self._lookup = LookUp([prompt.ids.clamp(0, decoder.vocabulary - 1) for prompt in prompts])
        self._recycled = Recycled()
        self._contexts: list[Context] = [tuple(prompt.ids[-CONTEXT:].tolist()) for prompt in prompts]
        self._tally = Tally(phases.layers, config.method, settings.exact)
        # A model that counts on from one length does so for the tokens that are not fed too.
        is_bounded = decoder.spec.needs_length and decoder.position_limit and not decoder.can_pass_last_position
        widest = max(int(prompt.columns[-1]) + 1 - len(prompt) for prompt in prompts)
        self._room = (decoder.position_limit or 0) - widest if is_bounded else math.inf
        self._skips = self._refusals = 0

    def plan(self, plain_reads: float) -> RoundPlan | None:
        """The next round's plan, or None for plain steps, whose attention costs so much."""
        left, lengths, start = self._transcript.left, self._transcript.lengths, time.perf_counter()
        self._planner.costs.set_lengths(lengths, plain_reads)
        if self._skips:
            self._skips -= 1
            return None
        longest = max(lengths)
        choices = [
            each
            for each in self._choices
            if longest + each.width <= self._room
            and (not each.is_sampled or longest > self._budgets[each].most_read_whole)
        ]
        if not choices:
            return None
        trees = [self._tree(row) for row in range(len(left))]
        plan = self._planner.plan(left, trees, choices, self._recycled.coldness)
        self._refusals = 0 if plan else self._refusals + 1
        self._skips = min(self._refusals // 2, _MOST_SKIPPED)
        if plan is not None:
            for tree in (tree for tree, steps in zip(trees, plan.steps, strict=True) if not steps):
                tree.grow(plan.width)
        self._planning = time.perf_counter() - start
        return plan

    def queue_draft_steps(self, plan: RoundPlan) -> None:
        phases, extras = self._phases, self._phases.extras
        phases.load(plan)
        phases.begin_draft()
        if extras.states:
            self._replays.run("save", extras.save)
        self._run(plan.draft, partial(phases.draft_step, self._replays.forward, plan.draft), plan.draft_steps)
        if extras.states:
            self._replays.run("restore", extras.restore)
        self._await_draft = self._replays.fetch(phases.window[:, 1 : 1 + plan.draft_steps])

    def queue_verification(self, plan: RoundPlan, phase: Callable[..., Any]) -> Any:
        """Queues that method of `Phases`, and returns its result. It waits for draft steps, which trees go on from."""
        if plan.draft_steps:
            (chains,), timings = self._await_draft()
            self._note(timings)
            for row in (row for row, steps in enumerate(plan.steps) if steps):
                plan.trees[row] = self._tree(row, chains[row][: plan.steps[row]])
                plan.trees[row].grow(plan.width)
        self._phases.load(plan)
        return self._run(plan.verification, partial(phase, self._phases, self._replays.forward, plan.verification))

    def recycle(self, plan: RoundPlan, tokens: list[Any], chances: list[Any]) -> None:
        """Learns the likely tokens of a verification, at every node, whether it stood or not."""
        for tree, left, *likely in zip(plan.trees, self._transcript.left, tokens, chances, strict=True):
            if left:
                self._recycled.learn(reversed([*zip(tree.contexts, *likely, strict=False)]))

    def count(
        self, plan: RoundPlan | None, taken: list[Taken], timings: Timings, lengths: list[int], left: list[int]
    ) -> None:
        """Learns from a round, and counts it. `lengths` and `left` are the transcript's before the round."""
        # The device waits while the host plans a verification.
        self._note([(phase, seconds and seconds + (self._planning if plan else 0)) for phase, seconds in timings])
        self._planner.learn(plan, [each.accepted for each in taken], [each.number for each in taken], left)
        self._tally.add_round(plan, self._budgets.get(plan.draft if plan else DRAFT), taken, lengths)

    def extend(self, taken: list[Taken]) -> None:
        for row, each in enumerate(taken):
            if each.tokens:
                self._lookup.extend(row, each.tokens)
                self._contexts[row] = (*self._contexts[row], *each.tokens)[-CONTEXT:]

    def _tree(self, row: int, chain: Sequence[int] = ()) -> Tree:
        """A row's tree, yet to grow. Each node takes a position of the cache, which has room for the row's limit."""
        left = self._transcript.left[row]
        tree = Tree(self._contexts[row], chain if left else (), left, self._phases.paths is not None)
        return tree.sprout(self._lookup.propose(row, chain), self._recycled) if left > 1 else tree

    def _note(self, timings: Timings) -> None:
        for phase, seconds in timings:
            self._planner.costs.note(phase, seconds if self._trusts_clock else None)

    def _reads(self, decoder: Decoder) -> Reads:
        stores = [decoder.spec.stores[site.store] for site in decoder.spec.sites]
        longest = max(self._transcript.lengths)
        position = sum(each.position_bytes for each in stores if longest < (each.window or math.inf))
        weights, experts = decoder.weight_bytes, decoder.experts
        spared = 0 if self._phases.weights is None else (weights - experts.routed_bytes) // 2
        return Reads(weights, spared, position, self._budgets, experts.routed_bytes, experts.all_bytes)

    def _run(self, phase: Phase, work: Callable[[], Any], times: int = 1) -> Any:
        with self._replays.timing(phase):
            return [self._replays.run(phase, work) for _ in range(times)][-1]
