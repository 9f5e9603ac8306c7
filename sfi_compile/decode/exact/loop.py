"""Exact mode's loop. The host plans a round, queues all of it, and waits once for its results."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from sfi_compile.config import Config
from sfi_compile.decode.cache import Cache
from sfi_compile.decode.exact.costs import DENSE, DRAFT, SELECT, Costs, Part
from sfi_compile.decode.exact.lookup import LookUp, Proposal
from sfi_compile.decode.exact.passes import Passes
from sfi_compile.decode.exact.planner import Planner, RoundPlan
from sfi_compile.decode.exact.replays import Replays
from sfi_compile.decode.exact.rounds import Outcome, Rounds
from sfi_compile.decode.exact.tally import Tally
from sfi_compile.decode.exact.transcript import Transcript
from sfi_compile.decode.loop import GPU_BURST, Step
from sfi_compile.decode.models import Decoder
from sfi_compile.decode.sampling import Sampler
from sfi_compile.decode.settings import Settings
from sfi_compile.kernels.buffers import Policy
from sfi_compile.kernels.verification import MOST_QUERIES


class ExactLoop:
    """A context manager, as `Loop` is. The cache also needs `MOST_QUERIES` spare positions."""

    def __init__(
        self, decoder: Decoder, cache: Cache, config: Config, settings: Settings, ids: Tensor, first_logits: Tensor
    ) -> None:
        self._decoder, self._cache, self._config, self._settings = decoder, cache, config, settings
        self._on_gpu = decoder.device.type == "cuda"
        lengths, budget = [len(held) for held in cache.held], Policy.of(config).budget
        # While the budget covers the context, a fast step costs what a dense one does.
        can_skip = max(lengths) + settings.max_new_tokens > budget and len(config.dense_layers) < len(cache.keys)
        most_steps = min(config.max_interval, MOST_QUERIES) - 1 if can_skip else 0
        sampler = Sampler(settings, ids, first_logits.shape[1], decoder.device)
        self._passes = Passes(decoder, cache, config, selects=most_steps > 0)
        on_device = torch.tensor(lengths, device=decoder.device)
        self._parts = Rounds(self._passes, sampler, settings, on_device, first_logits.shape[1])
        self._replays = Replays(decoder.device, sampler)
        position_bytes = sum(each[0, :, 0].nbytes for each in (*cache.keys, *cache.values))
        # Which tokens a seed gives depends on the drafts, so they must not depend on timing.
        self._costs = Costs(decoder.weight_bytes, position_bytes, budget, self._on_gpu, settings.seed is None)
        self._planner = Planner(self._costs, most_steps)
        self._lookup = LookUp([held.tolist() for held in cache.held])
        self.transcript = Transcript(lengths, settings)
        self.has_evidence = self._has_verified = False
        self._first = self._parts.begin(first_logits)

    def __enter__(self) -> "ExactLoop":
        self._context = ExitStack()
        self._context.enter_context(self._decoder.tuned_for_decoding())
        return self

    def __exit__(self, *error: Any) -> None:
        with self._context:
            self._replays.close()

    def steps(self) -> Iterator[Step]:
        """Every new token, until all rows have ended. A row that has ended gives padding."""
        self._record(self._first.results.tolist(), self._first.logits)
        yield from self.transcript.new_columns()
        while any(self.transcript.left):
            plan = self.choose_plan()
            outcomes = self._queue_dense_steps() if plan is None else [self._queue_round(plan)]
            # On a GPU, the caller takes the last round's tokens while this one runs.
            yield from self.transcript.new_columns()
            self._receive(plan, outcomes)
            if not self._on_gpu:
                yield from self.transcript.new_columns()
        yield from self.transcript.new_columns()

    def _queue_round(self, plan: RoundPlan) -> Outcome:
        self._parts.load(plan)
        if plan.draft_steps:
            with self._replays.timing(SELECT):
                self._replays.run(SELECT, self._parts.select)
            with self._replays.timing(DRAFT):
                for _ in range(plan.draft_steps):
                    self._replays.run(DRAFT, self._parts.draft_step)
        self.has_evidence = self._has_verified = True
        with self._replays.timing(plan.width):
            return self._replays.run(plan.width, partial(self._parts.verify, plan.width))

    def choose_plan(self) -> RoundPlan | None:
        left = self.transcript.left
        self._costs.set_lengths(self.transcript.lengths)
        proposals = [
            self._lookup.propose(row, MOST_QUERIES - 1) if count else Proposal([], []) for row, count in enumerate(left)
        ]
        # The first round verifies, so that it is the first call that compiles the pass, or is refused.
        return self._planner.plan(left, proposals, self.has_evidence, must_verify=not self._has_verified)

    def _queue_dense_steps(self) -> list[Outcome]:
        outcomes, self.has_evidence = [], False
        with self._replays.timing(DENSE):
            for _ in range(min(GPU_BURST if self._on_gpu else 1, max(self.transcript.left))):
                results, logits = self._replays.run(DENSE, self._parts.dense_step)
                outcomes.append(Outcome(results.clone(), logits.clone() if self._settings.output_logits else logits))
        return outcomes

    def _receive(self, plan: RoundPlan | None, outcomes: list[Outcome]) -> None:
        all_results = torch.stack([outcome.results for outcome in outcomes]).tolist()  # the round's one wait
        for part, seconds in self._replays.take_timings():
            self.note_time(part, seconds)
        for results, outcome in zip(all_results, outcomes, strict=True):
            self.count(plan, results)
            self._record(results, outcome.logits)

    def note_time(self, part: Part, seconds: float | None) -> None:
        self._costs.note(part, seconds)

    def count(self, plan: RoundPlan | None, results: list[list[int]]) -> None:
        self._planner.acceptance.fade(max(taken for taken, *_ in results))
        for row, ((taken, accepted, *_), length) in enumerate(zip(results, self.transcript.lengths, strict=True)):
            drafted, by_model = (plan.counts[row], plan.by_model[row]) if plan else (0, False)
            if by_model:
                self._planner.acceptance.note(accepted, accepted < drafted)
            if taken:
                self._tally.add_row(length, drafted * by_model, drafted, min(accepted, taken), taken)
        self._tally.close_round(1 + plan.draft_steps if plan else 1)

    def _record(self, results: list[list[int]], logits: Tensor) -> None:
        for row, (taken, accepted, *tokens) in enumerate(results):
            if taken:
                self._lookup.extend(row, tokens[:taken])
                self.transcript.add(
                    row, tokens[:taken], accepted, logits[row] if self._settings.output_logits else None
                )

    @cached_property
    def _tally(self) -> Tally:
        return Tally(self._config, self._cache, self._passes.layer_names)
