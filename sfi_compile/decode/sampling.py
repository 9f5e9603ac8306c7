"""Chooses each row's next token as transformers does, with tensor operations that a CUDA graph can hold."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sfi_compile.backend.capture import CapturedWork, warn_of_no_graphs
from sfi_compile.checks import first_line
from sfi_compile.decode.settings import Settings

# Top-k keeps every token that ties with the k-th, and 16-bit logits often tie.
_ROOM_FOR_TIES = 64
_NO_TOKEN = -1


class NoChances(RuntimeError):
    def __init__(self, row: int, settings: Settings) -> None:
        super().__init__(
            f"Cannot sample row {row}: its probabilities hold NaN. Either the model's logits hold NaN or inf, or "
            f"temperature={settings.temperature} or repetition_penalty={settings.repetition_penalty} overflows them."
        )


def check_drawn(tokens: Sequence[int], row: int, settings: Settings) -> None:
    """`tokens` have come to the host through `Sampler.reported`."""
    if _NO_TOKEN in tokens:
        raise NoChances(row, settings)


class Sampler:
    def __init__(self, settings: Settings, ids: Tensor, vocabulary: int, device: torch.device) -> None:
        """`ids` is the prompt [B, T], whose tokens the repetition penalty covers too."""
        self._settings = settings
        self._seen = self._is_end = self.generator = None
        if settings.repetition_penalty != 1:
            seen = torch.zeros(len(ids), max(vocabulary, int(ids.max()) + 1), dtype=torch.bool).scatter_(1, ids, True)
            self._seen = seen[:, :vocabulary].to(device)
        if settings.min_new_tokens > 0:
            self._is_end = torch.isin(torch.arange(vocabulary), torch.tensor(settings.eos_token_ids)).to(device)
        if settings.do_sample:
            # Drawn from torch's own generator, so that torch.manual_seed works too.
            seed = int(torch.randint(2**62, (), device="cpu")) if settings.seed is None else settings.seed
            self.generator = torch.Generator(device).manual_seed(seed)

    def choose(self, logits: Tensor, count: Tensor) -> Tensor:
        """[B, 1] from `logits` [B, V], after `count` new tokens."""
        logits = self.adjusted(logits[:, None], count[..., None])[:, 0]
        if self._settings.do_sample:
            chances, candidates = self._shortlist(logits)
            tokens = self.draw(chances) if candidates is None else candidates.gather(1, self.draw(chances))
        else:
            tokens = logits.argmax(1, keepdim=True)
        self.note(tokens)
        return tokens

    def adjusted(self, logits: Tensor, count: Tensor, drafts: Tensor | None = None) -> Tensor:
        """`logits` [B, N, V] with the penalty and the least length. `drafts` [B, N, W] count as seen."""
        settings = self._settings
        if self._seen is not None:
            seen = self._seen[:, None].expand_as(logits)
            seen = seen if drafts is None else seen.scatter(2, drafts, True)
            logits, penalty = logits.float(), settings.repetition_penalty
            logits = torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
        if self._is_end is not None:
            logits = logits.masked_fill(self._is_end & (count < settings.min_new_tokens), -torch.inf)
        return logits

    def note(self, tokens: Tensor) -> None:
        if self._seen is not None:
            self._seen.scatter_(1, tokens, True)

    def chances(self, logits: Tensor) -> Tensor:
        """Each token's chance of being chosen, from adjusted `logits` [B, N, V]."""
        chances, candidates = self._shortlist(logits.flatten(0, 1))
        chances = chances / chances.sum(1, keepdim=True)
        if candidates is not None:
            chances = chances.new_zeros(len(chances), logits.shape[2]).scatter_(1, candidates, chances)
        return chances.view(logits.shape)

    def draw(self, chances: Tensor) -> Tensor:
        """The exponential race, which torch.multinomial also runs, but after checks that wait for the device."""
        waits = torch.empty_like(chances).exponential_(generator=self.generator)
        winners = (chances / waits).argmax(1, keepdim=True)
        self._had_chance = chances.gather(1, winners) > 0
        return winners

    def reported(self, tokens: Tensor) -> Tensor:
        """The newest choice [B, 1] as the host is to see it, marked where there was nothing to draw from."""
        return tokens.where(self._had_chance, _NO_TOKEN) if self._settings.do_sample else tokens

    def capture(self, work: Callable[[], Any], device: torch.device) -> CapturedWork | None:
        """A CUDA graph of `work`, which may sample. None, with a warning, if there can be none."""
        spare = self.generator and self.generator.clone_state()
        try:
            return CapturedWork(work, device, self.generator)
        except RuntimeError as error:
            # A generator that took part in a failed capture refuses to run.
            self.generator = spare
            warn_of_no_graphs(first_line(error))
            return None

    def _shortlist(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """Chances that need not sum to 1, and their tokens unless they cover the vocabulary in order."""
        settings, vocabulary, candidates = self._settings, logits.shape[1], None
        if 0 < settings.top_k < vocabulary:
            logits, candidates = logits.topk(min(settings.top_k + _ROOM_FOR_TIES, vocabulary))
            logits = logits.masked_fill(logits < logits[:, settings.top_k - 1, None], -torch.inf)
        elif settings.top_p < 1:
            logits, candidates = logits.sort(descending=True)
        chances = (logits.float() / settings.temperature).softmax(1)
        if settings.top_p < 1:
            chances[:, 1:].masked_fill_(chances.cumsum(1)[:, :-1] >= settings.top_p, 0)
        if settings.min_p > 0:
            chances.masked_fill_(chances < settings.min_p * chances.amax(1, keepdim=True), 0)
        return chances, candidates
