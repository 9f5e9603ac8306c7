"""Exact mode's loop. The host plans a round, queues all of it, and waits once for its results."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sfi_compile.config import Config
from sfi_compile.decode.cache import Cache
from sfi_compile.decode.exact.costs import DENSE, DRAFT, SELECT, Costs, Part
from sfi_compile.decode.exact.lookup import LookUp, Proposal
from sfi_compile.decode.exact.passes import Passes
from sfi_compile.decode.exact.planner import Planner, RoundPlan
from sfi_compile.decode.exact.replays import Replays
from sfi_compile.decode.exact.rounds import Rounds
from sfi_compile.decode.exact.tally import Tally
from sfi_compile.decode.exact.transcript import Transcript
from sfi_compile.decode.loop import Step
from sfi_compile.decode.models import Decoder
from sfi_compile.decode.sampling import Sampler, check_drawn
from sfi_compile.decode.settings import Settings
from sfi_compile.kernels.buffers import Policy
from sfi_compile.kernels.verification import MOST_QUERIES

_WIDEST_WITH_EXPERTS = 4  # bounds the memory that their copies take
_GPU_BURST = 4  # dense steps between two plans


class _Queued(NamedTuple):
    plan: RoundPlan | None
    wait: Callable[[], Any]
    logits: list[Tensor]  # of each dense pass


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
        self._replays = Replays(decoder.device, sampler, self._passes)
        position_bytes = sum(each[0, :, 0].nbytes for each in (*cache.keys, *cache.values))
        # Which tokens a seed gives depends on the drafts, so they must not depend on timing.
        self._costs = Costs(decoder.weight_bytes, position_bytes, budget, self._on_gpu, settings.seed is None)
        widest = _WIDEST_WITH_EXPERTS if decoder.copies_experts else MOST_QUERIES
        self._planner = Planner(self._costs, most_steps, widest)
        self._lookup = LookUp([held.tolist() for held in cache.held])
        self.transcript = Transcript(lengths, settings)
        self.has_evidence = self._has_selected = False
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
        self._tally = Tally(self._config, self._cache, self._passes.layer_names())
        self._record(self._first.results.tolist(), self._first.logits)
        yield from self.transcript.new_columns()
        queued: deque[_Queued] = deque()
        while any(self.transcript.left):
            plan, unqueued = self.choose_plan(), max(self.transcript.left) - sum(len(each.logits) for each in queued)
            # A draft needs the newest token, but dense steps do not, so a GPU gets the next ones ahead of time.
            if plan is None and unqueued > 0:
                queued.append(self._queue_dense_steps(min(_GPU_BURST if self._on_gpu else 1, unqueued)))
                if self._on_gpu and len(queued) == 1:
                    continue
            elif plan is not None and not queued:
                queued.append(self._queue_round(plan))
            # On a GPU, the caller takes the last round's tokens while this one runs.
            yield from self.transcript.new_columns()
            self._receive(queued.popleft())
            if not self._on_gpu:
                yield from self.transcript.new_columns()
        yield from self.transcript.new_columns()

    def choose_plan(self) -> RoundPlan | None:
        left = self.transcript.left
        self._costs.set_lengths(self.transcript.lengths)
        proposals = [
            self._lookup.propose(row, MOST_QUERIES - 1) if count else Proposal([], []) for row, count in enumerate(left)
        ]
        return self._planner.plan(left, proposals, self.has_evidence)

    def _queue_round(self, plan: RoundPlan) -> _Queued:
        self._parts.load(plan)
        if plan.draft_steps:
            if not self._has_selected:
                self._run(SELECT, self._parts.select)
            self._run(DRAFT, self._parts.draft_step, plan.draft_steps)
        results, logits = self._run(plan.width, partial(self._parts.verify, plan.width))
        queued = _Queued(plan, self._replays.fetch(results[None]), [logits])
        # The next round will probably draft too, and the Selector keeps a GPU busy while the host plans it.
        self.has_evidence, self._has_selected = True, self._on_gpu and plan.draft_steps > 0
        if self._has_selected:
            self._run(SELECT, self._parts.select)
        return queued

    def _run(self, part: Part, work: Callable[[], Any], times: int = 1) -> Any:
        with self._replays.timing(part):
            return [self._replays.run(part, work) for _ in range(times)][-1]

    def _queue_dense_steps(self, count: int) -> _Queued:
        self.has_evidence, all_results, all_logits = False, [], []
        with self._replays.timing(DENSE):
            for _ in range(count):
                results, logits = self._replays.run(DENSE, self._parts.dense_step)
                all_results.append(results.clone())
                all_logits.append(logits.clone() if self._settings.output_logits else logits)
        return _Queued(None, self._replays.fetch(torch.stack(all_results)), all_logits)

    def _receive(self, queued: _Queued) -> None:
        all_results, timings = queued.wait()
        for part, seconds in timings:
            self.note_time(part, seconds)
        for results, logits in zip(all_results, queued.logits, strict=True):
            self.count(queued.plan, results)
            self._record(results, logits)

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
                check_drawn(tokens[:taken], row, self._settings)
                self._lookup.extend(row, tokens[:taken])
                kept_logits = logits[row] if self._settings.output_logits else None
                self.transcript.add(row, tokens[:taken], accepted, kept_logits)
