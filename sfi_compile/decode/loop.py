"""The decode loop. `ahead.py` runs it, or `lockstep.py` where the host has a part in choosing each token.

Plain decoding is rounds with no draft. In exact mode, a `Drafter` plans rounds that have one.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sfi_compile.config import Config
from sfi_compile.decode.ahead import run_ahead
from sfi_compile.decode.cache import Cache
from sfi_compile.decode.engine import give_back, take_engine
from sfi_compile.decode.exact.costs import DENSE
from sfi_compile.decode.exact.drafter import Drafter, drafting_config
from sfi_compile.decode.exact.planner import RoundPlan
from sfi_compile.decode.forward import Forward
from sfi_compile.decode.lockstep import run_in_lockstep
from sfi_compile.decode.prompts import Prompt
from sfi_compile.decode.replays import Replays, Timings
from sfi_compile.decode.settings import Settings
from sfi_compile.decode.transcript import Column, Taken, Transcript
from sfi_compile.decode.watch import Watch
from sfi_compile.models.decoder import Decoder
from sfi_compile.models.rules import Rules


@dataclass(frozen=True)
class Hooks:
    """For measuring the loop."""

    # Gets the tokens [B, 1] that the step will feed, and each state's `forced` flags. It may change either.
    before_step: Callable[[Tensor, list[Tensor]], None] | None = None
    after_round: Callable[[RoundPlan | None, list[Taken], Timings], None] | None = None
    attend: Callable[..., Tensor] | None = None  # in place of that kernel, in layers with no window
    draft_width: int | None = None  # in exact mode, every row takes draft steps, as many as this width allows
    logs_slow_share: bool = False


class Loop:
    """For one call. The cache must hold the prompts."""

    def __init__(
        self,
        decoder: Decoder,
        cache: Cache,
        prompts: list[Prompt],
        config: Config,
        settings: Settings,
        vocabulary: int,
        hooks: Hooks,
        rules: Rules,
        watch: Watch,
    ) -> None:
        self._decoder, self._cache, self._prompts = decoder, cache, prompts
        self.settings, self.hooks, self.rules, self.watch = settings, hooks, rules, watch
        self.on_gpu, self.drafter = decoder.device.type == "cuda", None
        self.transcript = transcript = Transcript([len(prompt) for prompt in prompts], settings)
        self._longest = max(transcript.lengths)  # of the rows, in the last step that was queued
        self._steps, self._ended_on_device = max(transcript.left), set[int]()
        most_draft_steps = config.max_interval - 1
        if settings.exact:
            config = drafting_config(config, decoder, self._longest + self._steps)
            if decoder.anatomy.needs_length and len(prompts) > 1:  # so its rows cannot go at their own pace
                rules.prepare_to_process()
        self._config = config
        self.engine = engine = take_engine(decoder, cache, config, settings, vocabulary, hooks.attend, rules.processes)
        self.forward = Forward(decoder, engine.layers, engine.extras, config.compiler)
        self.replays = Replays(engine.graphs, self.forward, decoder.device)
        self._states = [] if settings.exact else engine.layers.selecting
        if engine.parts is not None:
            shared = engine.parts, self.forward, self.replays, transcript
            self.drafter = Drafter(decoder, prompts, config, most_draft_steps, settings, *shared, hooks.draft_width)

    def columns(self, ids: Tensor, first_logits: Tensor) -> Generator[Column, None, None]:
        """Every new token, until all rows have ended. `ids` is what the repetition penalty covers."""
        engine, decoder = self.engine, self._decoder
        try:
            with ExitStack() as stack:
                stack.callback(engine.layers.release)
                engine.layers.bind(self._cache)
                engine.extras.bind(decoder, self._cache, self._prompts, self._steps)
                stack.callback(self.replays.finish)
                stack.callback(engine.extras.release, self._cache)
                stack.enter_context(decoder.tuned_for_decoding())
                for state in self._states:
                    state.forced.zero_()
                self._warm_up()
                engine.rounds.begin(self.settings, self.transcript, ids)
                yield from (run_in_lockstep if self.rules.processes else run_ahead)(self, first_logits[:, None])
        except GeneratorExit:
            pass
        # A graph would not see a change in the Python objects that a user's selector reads.
        if not self.replays.has_failed and not callable(self._config.selector) and self.hooks.attend is None:
            give_back(decoder, engine)

    @property
    def state_bytes(self) -> int:
        """Of a call that is not in exact mode, once it has begun."""
        return self.engine.layers.sketch_bytes + sum(state.size_in_bytes() for state in self._states)

    @property
    def draft_weight_bytes(self) -> int:
        parts = self.engine.parts
        return parts.weights.nbytes if parts and parts.weights else 0

    def queue_step(self, finish: Callable[[Tensor], Any]) -> Any:
        """A round with no draft. `finish` gets its logits, within the same CUDA graph."""
        rounds = self.engine.rounds

        def step() -> Any:
            result = finish(self.forward(rounds.newest, rounds.batch))
            rounds.batch.is_new.zero_()
            return result

        if self.hooks.before_step is not None:
            self.hooks.before_step(rounds.newest, [state.forced for state in self._states])
        # Until a row outgrows the budget, a step can do without the Selector.
        self._longest += 1
        for state in self._states:
            state.fits_budget = self._longest <= state.policy.most_read_whole
        fits = any(state.fits_budget for state in self._states)
        return self.replays.run("within the budget" if fits else DENSE, step)

    def slow_share(self) -> Tensor | None:
        """Of the step that was queued last, if anyone listens."""
        if not self.hooks.logs_slow_share or not self._states:
            return None
        return torch.cat([state.step.slow.flatten() for state in self._states]).float().mean()

    def kept(self, logits: Tensor) -> Tensor | None:
        return logits.to(torch.float32, copy=True) if self.settings.output_logits else None

    def record(self, taken: list[Taken], logits: Tensor | None, slow_share: float | None) -> None:
        self.transcript.add(taken, logits, float(self.settings.exact) if slow_share is None else slow_share)
        if self.drafter is not None:
            self.drafter.extend(taken)

    def new_columns(self, is_ahead: bool = False) -> Iterator[Column]:
        return self.transcript.new_columns(self._stopped_by, is_ahead)

    def _stopped_by(self, column: Tensor) -> list[int]:
        stopped = self.rules.stopped_by(column)
        for row in set(stopped) - self._ended_on_device:
            self.engine.rounds.batch.lengths[row].zero_()
        self._ended_on_device.update(stopped)
        return stopped

    def _warm_up(self) -> None:
        """Compiles before the first token where that is shown, so that no streamed text is written over."""
        engine = self.engine
        with self.watch.compiling():
            if self.watch.shows_progress and not engine.is_warm and self._steps > 1:
                batch = engine.rounds.batch
                self.forward(engine.rounds.newest, batch._replace(lengths=torch.zeros_like(batch.lengths)))
                engine.is_warm = True
            if self.drafter is not None:
                self.drafter.warm_up()
