"""Chooses each row's next token as transformers does, with tensor operations that a CUDA graph can hold.

Each setting is a tensor with a value for each row, so one graph serves all values. Logits are [B, N, V] throughout.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sfi_compile.decode.settings import Settings
from sfi_compile.kernels import kernels_for, load_kernels
from sfi_compile.kernels.common.step import round_up
from sfi_compile.kernels.token_sampling import LONGEST_SHORTLIST, Cuts
from sfi_compile.kernels.token_sampling.top_k_reference import race, shortlist

# Top-k keeps every token that ties with the k-th, and 16-bit logits often tie.
_ROOM_FOR_TIES = 64
_SHORTLIST_STEP = 128  # on a GPU, so that the usual values of top_k share a graph
NO_TOKEN = -1


class NoChances(RuntimeError):
    def __init__(self, row: int, settings: Settings) -> None:
        super().__init__(
            f"Cannot sample row {row}: its probabilities hold NaN. Either the model's logits hold NaN or inf, or "
            f"temperature={settings.temperature} or repetition_penalty={settings.repetition_penalty} overflows them."
        )


class Stages(NamedTuple):
    """Which work is done at all. Each is a pass over the vocabulary, too dear to run when no row asks for it."""

    penalises: bool
    holds_back_ends: bool
    samples: bool
    shortlist: int  # of the best tokens, in order; 0 for all tokens, unordered

    @classmethod
    def of(cls, settings: Settings, vocabulary: int, device: torch.device) -> "Stages":
        shortlist = vocabulary if settings.top_p < 1 else 0
        if 0 < settings.top_k < vocabulary:
            shortlist = round_up(settings.top_k + _ROOM_FOR_TIES, _SHORTLIST_STEP if device.type == "cuda" else 1)
        asked = settings.repetition_penalty != 1, settings.min_new_tokens > 0, settings.do_sample
        return cls(*asked, min(shortlist, vocabulary))


class Sampler:
    def __init__(self, stages: Stages, rows: int, vocabulary: int, device: torch.device) -> None:
        self.stages, self._kernels = stages, kernels_for(device) if stages.samples else load_kernels("reference")
        self._seeds = torch.zeros(rows, dtype=torch.int64, device=device)
        self._tokens = torch.arange(vocabulary * stages.samples, device=device)
        self._numbers = torch.zeros(4, rows, 1, 1, dtype=torch.float32, device=device)
        self._counts = torch.zeros(2, rows, 1, 1, dtype=torch.int64, device=device)
        self._penalty, self._least_new = self._numbers[0], self._counts[1]
        self._cuts = Cuts(self._counts[0], *self._numbers[1:])
        self.is_end = torch.zeros(vocabulary, dtype=torch.bool, device=device)
        self._seen = self.is_end.new_zeros(rows, vocabulary * stages.penalises)

    def load(self, settings: Settings, ids: Tensor) -> None:
        """Takes a call's settings, and its prompt `ids` [B, T] on the CPU, which the repetition penalty covers."""
        vocabulary = len(self.is_end)
        top_p = settings.top_p if settings.top_p < 1 else math.inf  # a sum of chances may round up to 1
        numbers = settings.repetition_penalty, settings.temperature, top_p, settings.min_p
        counts = (
            min(settings.top_k or vocabulary, vocabulary) - 1,
            min(settings.min_new_tokens, settings.max_new_tokens),
        )
        for table, values in ((self._numbers, numbers), (self._counts, counts)):
            by_row = [torch.tensor(each, dtype=table.dtype, device="cpu").expand(len(ids)) for each in values]
            table.copy_(torch.stack(by_row)[..., None, None])
        self.is_end.zero_()[[token for token in settings.eos_token_ids if token < vocabulary]] = True
        if self.stages.penalises:
            size = max(vocabulary, int(ids.max()) + 1 if ids.numel() else 0)
            self._seen.copy_(ids.new_zeros(len(ids), size, dtype=torch.bool).scatter_(1, ids, True)[:, :vocabulary])
        if self.stages.samples:
            self._seeds.copy_(
                torch.tensor([(seed + 2**63) % 2**64 - 2**63 for seed in settings.seeds(len(ids))], device="cpu")
            )

    def choose(self, logits: Tensor, count: Tensor, drafts: Tensor | None = None) -> Tensor:
        """The tokens [B, N] that follow `count` [B, N] new tokens."""
        logits = self.adjusted(logits, count, drafts)
        if not self.stages.samples:
            return logits.argmax(2)
        if 0 < (width := self.stages.shortlist) <= LONGEST_SHORTLIST:
            tokens, self._had_chance = self._kernels.sample(logits, self._cuts, width, self._seeds, count)
            return tokens
        chances, candidates = shortlist(logits, self._cuts, width)
        return self._draw(chances, count, candidates)

    def pick(self, scores: Tensor, count: Tensor) -> Tensor:
        """The tokens [B, 1], from `scores` [B, V] that all settings have been applied to."""
        return self._draw(scores.softmax(1)[:, None], count) if self.stages.samples else scores.argmax(1, keepdim=True)

    def adjusted(self, logits: Tensor, count: Tensor, drafts: Tensor | None = None) -> Tensor:
        """The logits with the penalty and the least length. `drafts` [B, N, W] count as seen."""
        if self.stages.penalises:
            seen, logits = self._seen[:, None].expand_as(logits), logits.float()
            seen = seen if drafts is None else seen.scatter(2, drafts, True)
            logits = torch.where(seen, torch.where(logits < 0, logits * self._penalty, logits / self._penalty), logits)
        if self.stages.holds_back_ends:
            logits = logits.masked_fill(self.is_end & (count[..., None] < self._least_new), -torch.inf)
        return logits

    def note(self, tokens: Tensor) -> None:
        if self.stages.penalises:
            self._seen.scatter_(1, tokens, True)

    def reported(self, tokens: Tensor) -> Tensor:
        """The newest choice as the host is to see it: `NO_TOKEN` where there was nothing to draw from."""
        return tokens.where(self._had_chance, NO_TOKEN) if self.stages.samples else tokens

    def _draw(self, chances: Tensor, count: Tensor, candidates: Tensor | None = None) -> Tensor:
        """Draws [B, N]. A token's wait in the race depends only on its row's seed and on `count`."""
        tokens = self._tokens.expand_as(chances) if candidates is None else candidates
        winners, self._had_chance = race(chances, self._kernels.waits(self._seeds, count, tokens))
        return tokens.gather(2, winners[..., None])[..., 0]
