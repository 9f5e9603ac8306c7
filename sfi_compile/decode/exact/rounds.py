"""The parts of a round. Each changes only tensors on the device, so that a CUDA graph can hold it."""

from typing import NamedTuple

import torch
from torch import Tensor

from sfi_compile.decode.exact.acceptance import accept_by_rejection, accept_greedily
from sfi_compile.decode.exact.passes import Passes
from sfi_compile.decode.exact.planner import RoundPlan
from sfi_compile.decode.sampling import Sampler
from sfi_compile.decode.settings import Settings
from sfi_compile.kernels.verification import MOST_QUERIES


class Outcome(NamedTuple):
    results: Tensor  # [B, 2 + W]: how many new tokens a row got, how many of its drafts stood, and the tokens
    logits: Tensor  # [B, W, V]


class Rounds:
    def __init__(self, passes: Passes, sampler: Sampler, settings: Settings, lengths: Tensor, vocabulary: int) -> None:
        """The cache holds `lengths` positions. Call `begin` next."""
        self._passes, self._sampler, self._settings = passes, sampler, settings
        rows, device = len(lengths), lengths.device
        self._ends = torch.tensor(settings.eos_token_ids, dtype=torch.int64, device=device)
        self._places = torch.arange(MOST_QUERIES, device=device)
        self._lengths = lengths - 1  # of exact K and V; taking the first token adds the 1 back
        self._made = torch.zeros_like(lengths)  # new tokens
        self._running = torch.ones_like(lengths, dtype=torch.bool)
        self._accepted = torch.zeros_like(lengths)  # in the last verification
        self._window = lengths.new_zeros(rows, MOST_QUERIES)  # the newest token, which is not yet fed, then the draft
        self._plan = lengths.new_zeros(rows, 2 + MOST_QUERIES - 1)
        self._counts, self._by_model = self._plan[:, 0], self._plan[:, 1]
        self._draft_step = lengths.new_zeros(1)
        self._drafted: Tensor | None = None  # the chances that fast steps drew with
        if settings.do_sample:
            self._drafted = torch.zeros(rows, MOST_QUERIES - 1, vocabulary, device=device)

    def begin(self, logits: Tensor) -> Outcome:
        return self._take_one(logits)

    def load(self, plan: RoundPlan) -> None:
        padded = ([*tokens, *[0] * (MOST_QUERIES - 1 - len(tokens))] for tokens in plan.looked_up)
        table = [[*entry[:2], *entry[2]] for entry in zip(plan.counts, plan.by_model, padded, strict=True)]
        self._plan.copy_(torch.tensor(table, device="cpu"), non_blocking=True)
        self._window[:, 1:] = self._plan[:, 2:]
        self._draft_step.zero_()

    def dense_step(self) -> Outcome:
        return self._take_one(self._passes.step(self._newest(1), self._lengths, self._running, False))

    def select(self) -> None:
        self._passes.state.select_all(self._lengths * self._running, self._accepted)

    def draft_step(self) -> None:
        step = self._draft_step
        drafts = self._counts * self._by_model > step
        logits = self._passes.step(self._window.index_select(1, step), self._lengths + step, drafts, True)
        logits = self._adjusted(logits[:, None], step)
        if self._drafted is None:
            tokens = logits.argmax(2)
        else:
            chances = self._sampler.chances(logits)
            self._drafted.index_copy_(1, step, chances)
            tokens = self._sampler.draw(chances[:, 0])
        step += 1
        self._window.index_copy_(1, step, tokens.where(drafts[:, None], self._window.index_select(1, step)))

    def verify(self, width: int) -> Outcome:
        window, counts = self._newest(width), self._counts
        logits = self._passes.verify(window, self._lengths, (counts + 1) * self._running)
        adjusted, drafts = self._adjusted(logits, self._places[:width]), window[:, 1:]
        if self._drafted is None:
            accepted, last = accept_greedily(adjusted, drafts, counts)
        else:
            # A look-up drafts its token with certainty.
            drafted = self._drafted[:, : width - 1] * self._by_model[:, None, None]
            drafted.scatter_add_(2, drafts[..., None], (1.0 - self._by_model)[:, None, None].expand(-1, width - 1, 1))
            accepted, last = accept_by_rejection(
                self._sampler.chances(adjusted), drafted, drafts, counts, self._sampler
            )
        self._accepted.copy_(accepted[:, 0])
        return Outcome(self._take(window.roll(-1, 1).scatter_(1, accepted, last), self._accepted), logits)

    def _newest(self, width: int) -> Tensor:
        """Even a single row must lose the window's strides, or the pass would be compiled again for them."""
        return self._window[:, :width].clone(memory_format=torch.contiguous_format)

    def _adjusted(self, logits: Tensor, places: Tensor) -> Tensor:
        """`logits` [B, N, V] follow the window's tokens at `places` [N], and so the draft up to there."""
        earlier = self._window[:, None].where(self._places <= places[:, None], self._window[:, None, :1])
        return self._sampler.adjusted(logits, self._made[:, None, None] + places[:, None], earlier)

    def _take_one(self, logits: Tensor) -> Outcome:
        tokens = self._sampler.choose(logits, self._made[:, None])
        return Outcome(self._take(tokens, torch.zeros_like(self._made)), logits[:, None])

    def _take(self, tokens: Tensor, accepted: Tensor) -> Tensor:
        """Each running row takes its accepted drafts and one more of `tokens` [B, W], up to an end."""
        is_end = (tokens[..., None] == self._ends).any(2)
        taken = ((is_end.cumsum(1) == 0).sum(1).minimum(accepted) + 1) * self._running
        last = (taken - 1).clamp(min=0)[:, None]
        self._window[:, :1] = newest = tokens.gather(1, last)
        self._sampler.note(tokens.where(self._places[: tokens.shape[1]] <= last, newest))
        self._lengths += taken
        self._made += taken
        self._running &= ~is_end.gather(1, last)[:, 0] & (self._made < self._settings.max_new_tokens)
        if self._settings.do_sample:
            tokens = tokens.scatter(1, accepted[:, None], self._sampler.reported(tokens.gather(1, accepted[:, None])))
        return torch.cat([taken[:, None], accepted[:, None], tokens], 1)
