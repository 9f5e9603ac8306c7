"""The decode loop. It queues rounds on the device, and takes their tokens while later ones run.

Plain decoding is rounds with no draft. In exact mode, a `Drafter` plans rounds that have one.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sfi_compile.config import Config
from sfi_compile.decode.cache import Cache
from sfi_compile.decode.engine import give_back, take_engine
from sfi_compile.decode.exact.costs import DENSE
from sfi_compile.decode.exact.drafter import Drafter, drafting_config
from sfi_compile.decode.exact.planner import RoundPlan
from sfi_compile.decode.forward import Forward
from sfi_compile.decode.replays import Replays, Timings
from sfi_compile.decode.rounds import Outcome
from sfi_compile.decode.settings import Settings
from sfi_compile.decode.transcript import Column, Taken, Transcript
from sfi_compile.models.decoder import Decoder

# Steps whose tokens the host fetches together, while a GPU runs the next as many. Exact mode plans between them.
_BURST, _EXACT_BURST = 8, 4


@dataclass(frozen=True)
class Hooks:
    """For measuring the loop."""

    # Gets the tokens [B, 1] that the step will feed, and each state's `forced` flags. It may change either.
    before_step: Callable[[Tensor, list[Tensor]], None] | None = None
    after_round: Callable[[RoundPlan | None, list[Taken], Timings], None] | None = None
    attend: Callable[..., Tensor] | None = None  # in place of that kernel
    draft_width: int | None = None  # in exact mode, every row drafts by fast steps, as many as this width allows
    logs_slow_share: bool = False


class _Queued(NamedTuple):
    plan: RoundPlan | None
    wait: Callable[[], tuple[list[Any], Timings]]
    logits: list[Tensor | None]  # of each round


class Loop:
    """For one call. The cache must hold the prompts."""

    def __init__(
        self, decoder: Decoder, cache: Cache, config: Config, settings: Settings, vocabulary: int, hooks: Hooks
    ) -> None:
        self._decoder, self._cache, self._settings, self._hooks = decoder, cache, settings, hooks
        self._on_gpu, self._drafter = decoder.device.type == "cuda", None
        self._config = config = drafting_config(config, cache, settings) if settings.exact else config
        self._engine = engine = take_engine(decoder, cache, config, settings, vocabulary, hooks.attend)
        self._forward = Forward(decoder, engine.layers, config.compiler)
        self._replays = Replays(engine.graphs, engine.rounds.sampler, self._forward, decoder.device)
        self._transcript = Transcript([len(held) for held in cache.held], settings)
        self._longest = max(self._transcript.lengths)  # of the rows, in the last step that was queued
        self._states = [] if settings.exact else engine.layers.selecting
        if engine.parts is not None:
            shared = engine.parts, self._forward, self._replays, self._transcript
            self._drafter = Drafter(decoder, cache, config, settings, *shared, hooks.draft_width)

    def columns(self, ids: Tensor, first_logits: Tensor) -> Generator[Column, None, None]:
        """Every new token, until all rows have ended. `ids` is what the repetition penalty covers."""
        try:
            self._engine.layers.bind(self._cache)
            with self._decoder.tuned_for_decoding():
                yield from self._run(ids, first_logits)
        except GeneratorExit:
            pass
        finally:
            self._replays.finish()
            self._engine.layers.release()
        # A graph would not see a change in the Python objects that a user's selector reads.
        if not self._replays.has_failed and not callable(self._config.selector) and self._hooks.attend is None:
            give_back(self._decoder, self._engine)

    @property
    def state_bytes(self) -> int:
        """Of a call that is not in exact mode, once it has begun."""
        return self._engine.layers.sketch_bytes + sum(state.size_in_bytes() for state in self._states)

    def _run(self, ids: Tensor, first_logits: Tensor) -> Iterator[Column]:
        transcript, drafter = self._transcript, self._drafter
        for state in self._states:
            state.forced.zero_()
        if drafter is not None:
            drafter.warm_up()
        results, logits = self._engine.rounds.begin(self._settings, transcript.lengths, ids, first_logits)
        self._record(transcript.taken_from(results.tolist()), self._kept(logits), float(self._settings.exact))
        yield from transcript.new_columns()
        queued: deque[_Queued] = deque()
        burst = 1 if not self._on_gpu else _BURST if drafter is None else _EXACT_BURST
        while any(transcript.left):
            plan = None if drafter is None else drafter.plan()
            unqueued = max(transcript.left) - sum(len(each.logits) for each in queued)
            # A draft needs the newest token, but steps do not, so a GPU gets the next ones ahead of time.
            if plan is None and unqueued > 0:
                queued.append(self._queue_steps(min(burst, unqueued)))
                if self._on_gpu and len(queued) == 1:
                    continue
            elif drafter is not None and plan is not None and not queued:
                results, logits = drafter.queue(plan)
                queued.append(_Queued(plan, self._replays.fetch(results[None]), [self._kept(logits)]))
                drafter.look_ahead(plan)
            # On a GPU, the caller takes the last round's tokens while this one runs.
            yield from transcript.new_columns()
            self._receive(queued.popleft())
            if not self._on_gpu:
                yield from transcript.new_columns()
        yield from transcript.new_columns()

    def _queue_steps(self, count: int) -> _Queued:
        all_results, all_logits, shares = [], [], []
        with self._replays.timing(DENSE):
            for _ in range(count):
                if self._hooks.before_step is not None:
                    self._hooks.before_step(self._engine.rounds.newest, [state.forced for state in self._states])
                # Until a row outgrows the budget, a step can do without the Selector.
                self._longest += 1
                for state in self._states:
                    state.fits_budget = self._longest <= state.policy.most_read_whole
                fits = any(state.fits_budget for state in self._states)
                results, logits = self._replays.run("within the budget" if fits else DENSE, self._step)
                all_results.append(results.clone())
                all_logits.append(self._kept(logits))
                if self._hooks.logs_slow_share and self._states:
                    shares.append(torch.cat([state.step.slow.flatten() for state in self._states]).float().mean())
        if self._drafter is not None:
            self._drafter.has_evidence = False
        return _Queued(
            None, self._replays.fetch(*(torch.stack(each) for each in (all_results, shares) if each)), all_logits
        )

    def _step(self) -> Outcome:
        outcome = self._engine.rounds.step(self._forward)
        # Exact mode's rows stay new, and so its steps dense.
        if self._drafter is None:
            self._engine.rounds.batch.is_new.zero_()
        return outcome

    def _kept(self, logits: Tensor) -> Tensor | None:
        return logits.to(torch.float32, copy=True) if self._settings.output_logits else None

    def _receive(self, queued: _Queued) -> None:
        (all_results, *shares), timings = queued.wait()
        for number, (results, logits) in enumerate(zip(all_results, queued.logits, strict=True)):
            taken, own_timings = self._transcript.taken_from(results), [] if number else timings
            if self._drafter is not None:
                self._drafter.count(queued.plan, taken, own_timings)
            if self._hooks.after_round is not None:
                self._hooks.after_round(queued.plan, taken, own_timings)
            self._record(taken, logits, shares[0][number] if shares else float(self._settings.exact))

    def _record(self, taken: list[Taken], logits: Tensor | None, slow_share: float) -> None:
        self._transcript.add(taken, logits, slow_share)
        if self._drafter is not None:
            self._drafter.extend(taken)
