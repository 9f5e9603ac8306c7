"""One call's decode loop: its engine, its transcript, and the steps that it queues.

Plain decoding is rounds with no draft. With `exact` or `drafts`, a `Drafter` plans rounds that have one.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sfi_compile.decode.engine.forward import Forward
from sfi_compile.decode.engine.kinds import kinds_of, sketched_stores
from sfi_compile.decode.engine.layers import SHARED
from sfi_compile.decode.engine.prefixes import Prefixes
from sfi_compile.decode.engine.replays import Replays
from sfi_compile.decode.engine.rounds import Outcome
from sfi_compile.decode.engine.state import give_back, take_engine
from sfi_compile.decode.engine.transcript import Column, Taken, Transcript
from sfi_compile.decode.prompts import Prompt
from sfi_compile.decode.request import Request
from sfi_compile.decode.speculative.costs import PLAIN, Phase, Verification
from sfi_compile.decode.speculative.drafter import Drafter, drafting_config
from sfi_compile.decode.speculative.planner import RoundPlan


@dataclass(frozen=True)
class Hooks:
    """Ways to measure the loop."""

    before_step: Callable[[Tensor], None] | None = None  # gets the tokens [B, 1] to be fed, and may change them
    attend: Callable[..., Tensor] | None = None  # in place of the dense kernel, in layers with no window
    logs_slow_share: bool = False
    shares_prefixes: bool = True  # or each row runs the config's own method, whatever that costs


class Loop:
    """What a *driver* queues rounds on, and takes their tokens from. The cache must hold the prompts."""

    def __init__(self, request: Request, prompts: list[Prompt], vocabulary: int, hooks: Hooks) -> None:
        decoder, settings = request.decoder, request.settings
        self.transcript = Transcript([len(prompt) for prompt in prompts], settings)
        self.on_gpu = decoder.device.type == "cuda"
        self._prompts = prompts
        self._hooks = hooks
        self._phase: Phase = PLAIN  # of the last step that was queued
        self._ended_on_device: set[int] = set()
        self._longest = max(self.transcript.lengths)  # of the rows, in the last step that was queued
        self._steps = max(self.transcript.left)
        if settings.exact:
            request = replace(request, config=drafting_config(request.config, decoder, self._longest + self._steps))
        # Such a model's rows cannot go at their own pace.
        if settings.speculates and decoder.spec.needs_length and len(prompts) > 1:
            request.rules.prepare_to_process()
        self._request = request
        self.rules = request.rules
        kinds = kinds_of(request)
        self._prefixes = Prefixes(request, kinds, hooks.shares_prefixes)
        self.engine = engine = take_engine(request, kinds, self._prefixes, vocabulary, hooks.attend)
        self.rounds, self.extras = engine.rounds, engine.extras
        self.replays = Replays(engine.graphs, Forward(decoder, engine.layers, engine.extras, request.config.compiler))
        self._states = [] if settings.exact else engine.layers.selecting
        self.drafter = None
        if engine.phases is not None:
            self.drafter = Drafter(request, prompts, engine.phases, self.replays, self.transcript)

    def plan(self, queued: int = 0) -> RoundPlan | None:
        """The next round's plan, or None for plain steps. Up to `queued` tokens of each row are on their way."""
        if self.drafter is None:
            return None
        return self.drafter.plan(self._prefixes.least_reads(self.transcript.lengths), queued)

    def goes_on(self) -> bool:
        return any(self.transcript.left) and not self._request.monitor.is_over()

    def columns(self, driver: "Driver", ids: Tensor, first_logits: Tensor) -> Generator[Column, None, None]:
        """Every new token, until all rows have ended. `ids` is what the repetition penalty covers."""
        engine, decoder, cache = self.engine, self._request.decoder, self._request.cache
        try:
            with ExitStack() as stack:
                stack.callback(engine.layers.release)
                engine.layers.bind(cache, cache.sketch(decoder, sketched_stores(self._request)), self._prefixes.groups)
                if paths := engine.phases and engine.phases.paths:
                    stack.callback(paths.release)
                    paths.bind(cache)
                engine.extras.bind(decoder, cache, self._prompts, self._steps)
                stack.callback(self.replays.finish)
                stack.callback(engine.extras.release, cache)
                self._warm_up()
                engine.rounds.begin(self._request.settings, self.transcript, ids)
                yield from driver(self, first_logits[:, None])
        except GeneratorExit:
            pass
        # A graph would not see a change in the Python objects that a user's selector reads.
        if not self.replays.has_failed and not callable(self._request.config.selector) and self._hooks.attend is None:
            give_back(decoder, engine)

    def queue_step(self, finish: Callable[[Tensor], Any]) -> Any:
        """Queues a round with no draft. `finish` gets its logits, within the same CUDA graph."""
        rounds = self.rounds
        if self._hooks.before_step is not None:
            self._hooks.before_step(rounds.newest)
        # Until a row outgrows the budget, a step can do without the scan or the Selector.
        self._longest = max(self._longest + 1, *self.transcript.lengths)
        for state in self._states:
            state.fits_budget = self._longest <= state.budget.most_read_whole
        fits = any(state.fits_budget for state in self._states)
        self._phase = SHARED if self._prefixes.pay(self.transcript.lengths) else PLAIN
        graph = "within the budget" if fits and self._phase == PLAIN else self._phase
        with self.engine.layers.using(self._phase):
            return self.replays.run(graph, lambda: finish(self.replays.forward(rounds.newest, rounds.batch)))

    def slow_share(self) -> Tensor | None:
        """The share of running rows that were slow in the last queued step, if anyone listens."""
        if not self._hooks.logs_slow_share or not self._states:
            return None
        with self.engine.layers.using(self._phase):
            step = self.engine.layers.selecting[0].step
        return (step.slow * (step.reads > 0)).sum() / (step.reads > 0).sum().clamp(min=1)

    def kept(self, outcome: Outcome) -> tuple[Tensor | None, Tensor | None]:
        """The new tokens' logits [B, W, V] and log-probabilities [B, W], if they are asked for."""
        settings, (results, logits, paths) = self._request.settings, outcome
        if not (settings.output_logits or settings.output_logprobs):
            return None, None
        if paths is not None:
            logits = logits.take_along_dim(paths[..., None], 1)
        logits, logprobs = logits.to(torch.float32, copy=True), None
        if settings.output_logprobs:
            tokens = results[:, : logits.shape[1], None].clamp(min=0)
            logprobs = logits.log_softmax(2).gather(2, tokens)[..., 0]
        return logits if settings.output_logits else None, logprobs

    def record(self, taken: list[Taken], logits: Tensor | None, logprobs: Any, slow_share: float | None) -> None:
        share = float(self._request.settings.exact) if slow_share is None else slow_share
        self.transcript.add(taken, logits, logprobs, share)

    def new_columns(self, is_ahead: bool = False) -> Iterator[Column]:
        return self.transcript.new_columns(self._stopped_by, is_ahead)

    def end(self, rows: Iterable[int]) -> None:
        """Has those rows read nothing from the next step on."""
        for row in set(rows) - self._ended_on_device:
            self.rounds.batch.lengths[row].zero_()
            self._ended_on_device.add(row)

    def _stopped_by(self, column: Tensor) -> list[int]:
        self.end(stopped := self.rules.stopped_by(column))
        return stopped

    def _warm_up(self) -> None:
        """Compiles passes before the first token, with no row running.

        The step needs that where progress is shown, so that no streamed text is written over. The verifying pass
        always does, so that a warm-up call compiles it, and a refusal comes before any token.
        """
        monitor, warm_widths = self._request.monitor, self.engine.warm_widths
        widths = {1} if monitor.shows_progress and self._steps > 1 else set()
        widths.update(self.drafter.widths[:1] if self.drafter else ())
        with monitor.compiling():
            for width in sorted(widths - warm_widths):
                nothing, tokens = torch.zeros_like(self.rounds.batch.lengths), self.rounds.newest.repeat(1, width)
                batch = self.rounds.batch._replace(lengths=nothing, queries=nothing.clone() if width > 1 else None)
                with self.engine.layers.using(Verification(width) if width > 1 else PLAIN):
                    self.replays.forward(tokens, batch, torch.zeros_like(tokens) if width > 1 else None)
                warm_widths.add(width)


Driver = Callable[[Loop, Tensor], Iterator[Column]]  # runs a loop from the first logits [B, 1, V]
