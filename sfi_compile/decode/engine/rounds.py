"""The rows' progress, on the device. A round changes only tensors there, so that a CUDA graph can hold it."""

from typing import NamedTuple

import torch
from torch import Tensor

from sfi_compile.decode.engine.sampling import Sampler
from sfi_compile.decode.engine.transcript import Transcript
from sfi_compile.decode.settings import Settings
from sfi_compile.kernels.common.step import Batch


class Outcome(NamedTuple):
    results: Tensor  # [B, W]: each row's new tokens; after a verification, then how many of its drafts stood
    logits: Tensor  # [B, W, V]
    paths: Tensor | None = None  # [B, W]: after a verification, the node whose logits gave each new token


class Rounds:
    def __init__(self, sampler: Sampler, rows: int, device: torch.device) -> None:
        self.sampler = sampler
        self.newest = torch.zeros(rows, 1, dtype=torch.int64, device=device)  # the token that is not yet fed
        self.made, self._limit = torch.zeros_like(self.newest), torch.zeros_like(self.newest)  # of new tokens
        slots = torch.arange(rows, dtype=torch.int32, device=device)
        # A length includes the newest token, and is 0 once the row has ended.
        self.batch = Batch(slots, torch.zeros_like(slots), self.newest[:, 0])
        self.text: Tensor | None = None  # [B, T]: all tokens, if drafts look them up

    @property
    def left(self) -> Tensor:
        """[B]: the most new tokens that a running row may yet take."""
        return (self._limit - self.made)[:, 0]

    def begin(self, settings: Settings, transcript: Transcript, ids: Tensor) -> None:
        self.sampler.load(settings, ids)
        self.batch.lengths.copy_(torch.tensor(transcript.lengths, device="cpu"))
        self.made.fill_(settings.made)
        self._limit.copy_(settings.made + torch.tensor(transcript.left, device="cpu")[:, None])

    def take(self, tokens: Tensor, count: Tensor | int) -> None:
        """Gives each running row `count` [B, 1] of `tokens` [B, W], which repeat the last of them from there on."""
        self.newest.copy_(tokens[:, -1:])
        self.sampler.note(tokens)
        self.made += count
        lengths, has_ended = self.batch.lengths[:, None], self.sampler.is_end[tokens].any(1, keepdim=True)
        if self.text is not None:
            self.text.scatter_(1, lengths + torch.arange(tokens.shape[1], device=tokens.device), tokens)
        has_ended |= (self.made >= self._limit) | (lengths == 0)
        lengths.add_(count).masked_fill_(has_ended, 0)

    def take_one(self, logits: Tensor) -> Outcome:
        """Chooses and takes each row's next token, from `logits` [B, 1, V]."""
        self.take(tokens := self.sampler.choose(logits, self.made), 1)
        return Outcome(self.sampler.reported(tokens), logits)
