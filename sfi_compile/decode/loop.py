"""The decode loop. All that a step changes is on the device, so one CUDA graph holds it and the host runs ahead."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sfi_compile.backend.capture import CapturedWork
from sfi_compile.config import Config
from sfi_compile.decode.cache import Cache
from sfi_compile.decode.forward import Forward
from sfi_compile.decode.models import Decoder
from sfi_compile.decode.sampling import Sampler, check_drawn
from sfi_compile.decode.settings import Settings
from sfi_compile.kernels.buffers import Policy

# Steps whose tokens the host fetches together, while the GPU runs the next as many.
_GPU_BURST = 8


@dataclass(frozen=True)
class Step:
    tokens: Tensor  # [B], on the CPU
    logits: Tensor | None
    slow_share: float


class Loop:
    """A context manager. The cache must hold the prompts, after which the model gave `first_logits`."""

    def __init__(
        self,
        decoder: Decoder,
        cache: Cache,
        config: Config,
        settings: Settings,
        ids: Tensor,
        first_logits: Tensor,
        logs_slow_share: bool = False,
    ) -> None:
        self._decoder, self._settings, self._device = decoder, settings, decoder.device
        self._on_gpu = self._device.type == "cuda"
        self.forward = Forward(decoder, cache, config)
        self._sampler = Sampler(settings, ids, first_logits.shape[1], self._device)
        self._ends = torch.tensor(settings.eos_token_ids, dtype=torch.int64, device=self._device)
        self.lengths = torch.tensor([len(held) for held in cache.held], device=self._device)
        self.tokens = self.lengths.new_zeros(len(ids), 1)  # what the next step feeds
        self.running = torch.ones_like(self.lengths, dtype=torch.bool)
        self.count = self.lengths.new_zeros(1)  # of new tokens
        self._log = self.lengths.new_zeros(settings.max_new_tokens, len(ids))
        self._slow_shares = torch.zeros(settings.max_new_tokens, device=self._device) if logs_slow_share else None
        self._captured: CapturedWork | None = None
        self._is_warm, self._captures = False, self._on_gpu
        self._room = Policy.of(config).budget - max(map(len, cache.held))  # steps until a row outgrows the budget
        self._fits_budget = False
        self._logits = first_logits
        self._emit(first_logits)

    def __enter__(self) -> "Loop":
        self._context = ExitStack()
        self._context.enter_context(self._decoder.tuned_for_decoding())
        return self

    def __exit__(self, *error: Any) -> None:
        with self._context:
            # Steps may still be queued, on memory that is about to be freed.
            if self._on_gpu:
                torch.cuda.current_stream(self._device).record_event().synchronize()
            self._captured = None
            self.forward.forget_states()

    def steps(self) -> Iterator[Step]:
        """Every new token, until all rows have ended. A row that has ended gives padding."""
        ends, ended = set(self._settings.eos_token_ids), [False] * len(self.lengths)
        for step in self._all_steps():
            tokens = step.tokens.tolist()
            for row, token in enumerate(tokens):
                check_drawn([] if ended[row] else [token], row, self._settings)
            if any(ended):
                step.tokens[torch.tensor(ended)] = self._settings.pad_token_id or 0
            yield step
            ended = [was or token in ends for was, token in zip(ended, tokens, strict=True)]
            if all(ended):
                return

    def advance(self) -> None:
        """Queue one step. The first runs as it is, since it may compile and allocate. The second is captured."""
        self._room -= 1
        if self._is_warm and self._fits_budget != (self._room >= 0):
            # Until a row outgrows the budget, the graph can do without the Selector.
            self._fits_budget, self._captured = self._room >= 0, None
            for state in self.forward.states:
                state.fits_budget = self._fits_budget
        if self._captures and self._is_warm and self._captured is None and self.forward.can_replay:
            self._capture()
        if self._captured is None:
            self._logits, self._is_warm = self._step(), True
        else:
            self._captured.replay()
            self._logits = self._captured.outputs

    def _capture(self) -> None:
        self._captured = self._sampler.capture(self._step, self._device)
        self._captures = self._captured is not None

    def _step(self) -> Tensor:
        logits = self.forward(self.tokens, self.lengths, self.running)
        self.lengths += self.running
        if self._slow_shares is not None and (states := self.forward.states):
            flags = torch.cat([state.buffers.heads.slow.flatten() for state in states])
            self._slow_shares.index_copy_(0, self.count, flags.float().mean()[None])
        self._emit(logits)
        return logits

    def _emit(self, logits: Tensor) -> None:
        self.tokens.copy_(self._sampler.choose(logits, self.count))
        self._log.index_copy_(0, self.count, self._sampler.reported(self.tokens).T)
        self.count += 1
        if len(self._ends):
            self.running &= (self.tokens != self._ends).all(1)

    def _all_steps(self) -> Iterator[Step]:
        """The first token at once. On a GPU, the others come a burst late, so the GPU never waits for the host."""
        yield from self._fetch(0, [self._kept_logits()])
        total, burst = self._settings.max_new_tokens, _GPU_BURST if self._on_gpu else 1
        waiting: Iterator[Step] = iter(())
        for start in range(1, total, burst):
            logits = []
            for _ in range(min(burst, total - start)):
                self.advance()
                logits.append(self._kept_logits())
            fetched = self._fetch(start, logits)
            yield from waiting if self._on_gpu else fetched
            waiting = fetched
        yield from waiting

    def _kept_logits(self) -> Tensor | None:
        return self._logits.to(torch.float32, copy=True) if self._settings.output_logits else None

    def _fetch(self, start: int, logits: list[Tensor | None]) -> Iterator[Step]:
        """Starts the copy to the host now, and waits for it only when the result is read."""
        steps = slice(start, start + len(logits))
        tokens = self._log[steps].to("cpu", non_blocking=self._on_gpu)
        shares = torch.zeros(len(logits), device="cpu") if self._slow_shares is None else self._slow_shares[steps]
        shares = shares.to("cpu", non_blocking=self._on_gpu)
        arrived = torch.cuda.current_stream(self._device).record_event() if self._on_gpu else None

        def read() -> Iterator[Step]:
            if arrived is not None:
                arrived.synchronize()
            # A copy, so that what the caller keeps is not pinned memory.
            yield from map(Step, tokens.clone(), logits, shares.tolist())

        return read()
