"""Chooses each row's next token as transformers does, with tensor operations that a CUDA graph can hold."""

import torch
from torch import Tensor

from sfi_compile.decode.settings import Settings

# Top-k keeps every token that ties with the k-th, and 16-bit logits often tie.
_ROOM_FOR_TIES = 64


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
        settings = self._settings
        if self._seen is not None:
            logits, penalty = logits.float(), settings.repetition_penalty
            logits = torch.where(self._seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
        if self._is_end is not None:
            logits = logits.masked_fill(self._is_end & (count < settings.min_new_tokens), -torch.inf)
        tokens = self._draw(logits) if settings.do_sample else logits.argmax(1, keepdim=True)
        if self._seen is not None:
            self._seen.scatter_(1, tokens, True)
        return tokens

    def _draw(self, logits: Tensor) -> Tensor:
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
        # The exponential race, which torch.multinomial also runs, but after checks that wait for the device.
        waits = torch.empty_like(chances).exponential_(generator=self.generator)
        winners = (chances / waits).argmax(1, keepdim=True)
        return winners if candidates is None else candidates.gather(1, winners)
