"""The parts of a round that has a draft. Each changes only tensors on the device, so that a CUDA graph can hold it."""

import torch
from torch import Tensor

from sfi_compile.decode.exact.acceptance import accept_by_rejection, accept_greedily
from sfi_compile.decode.exact.planner import RoundPlan
from sfi_compile.decode.forward import Forward
from sfi_compile.decode.layers import Layers
from sfi_compile.decode.rounds import Outcome, Rounds
from sfi_compile.kernels.verification import MOST_QUERIES


class Parts:
    def __init__(self, rounds: Rounds, layers: Layers) -> None:
        self._rounds, self._sampler, self._batch, self.layers = rounds, rounds.sampler, rounds.batch, layers
        rows, device = len(rounds.newest), rounds.newest.device
        self._places = torch.arange(MOST_QUERIES, device=device)
        self._plan = rounds.newest.new_zeros(rows, 2 + MOST_QUERIES)
        # The window holds the newest token, which is not yet fed, and then the draft.
        self._counts, self._by_model, self._window = self._plan[:, 0], self._plan[:, 1], self._plan[:, 2:]
        self._accepted = rounds.newest.new_zeros(rows)  # in the last verification
        self._draft_step = rounds.newest.new_zeros(1)
        self._drafted: Tensor | None = None  # the chances that fast steps drew with
        if self._sampler.stages.samples:
            self._drafted = torch.zeros(rows, MOST_QUERIES - 1, len(self._sampler.is_end), device=device)
        self.is_warm = False

    def warm_up(self, forward: Forward) -> None:
        """Compiles the verifying pass if need be, so that a warm-up call does, and a refusal comes before any token."""
        if not self.is_warm:
            nothing = torch.zeros_like(self._batch.lengths)
            forward(self._fed(2), self._batch._replace(lengths=nothing, queries=nothing.clone()))
        self.is_warm = True
        # Looked-up drafts take these times 0, and an earlier call may have left NaN.
        if self._drafted is not None:
            self._drafted.zero_()

    def load(self, plan: RoundPlan) -> None:
        rows = zip(plan.counts, plan.by_model, plan.looked_up, strict=True)
        table = [[count, flag, 0, *tokens, *[0] * (MOST_QUERIES - 1 - len(tokens))] for count, flag, tokens in rows]
        self._plan.copy_(torch.tensor(table, device="cpu"), non_blocking=True)
        self._window[:, :1] = self._rounds.newest
        self._draft_step.zero_()

    def select(self) -> None:
        for state in self.layers.selecting:
            state.select(self._batch.slots, (self._batch.lengths - 1).clamp(min=0), self._accepted)

    def draft_step(self, forward: Forward) -> None:
        step = self._draft_step
        drafts = self._counts * self._by_model > step
        lengths = ((self._batch.lengths + step) * drafts).int()
        batch = self._batch._replace(lengths=lengths, is_new=torch.zeros_like(lengths))
        logits = self._adjusted(forward(self._window.index_select(1, step), batch), step)
        if self._drafted is None:
            tokens = logits.argmax(2)
        else:
            self._drafted.index_copy_(1, step, chances := self._sampler.chances(logits))
            tokens = self._sampler.draw(chances[:, 0])
        step += 1
        self._window.index_copy_(1, step, tokens.where(drafts[:, None], self._window.index_select(1, step)))

    def verify(self, forward: Forward, width: int) -> Outcome:
        window, counts, is_running = self._fed(width), self._counts, self._batch.lengths > 0
        lengths, queries = (((each + counts) * is_running).int() for each in (self._batch.lengths, 1))
        logits = forward(window, self._batch._replace(lengths=lengths, queries=queries))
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
        stands, drafts = self._places[:width] < accepted, window.roll(-1, 1)
        self._rounds.take(drafts.where(stands, last), accepted + 1)
        return Outcome(torch.cat([drafts.where(stands, self._sampler.reported(last)), accepted], 1), logits)

    def _fed(self, width: int) -> Tensor:
        """Even a single row must lose the window's strides, or the pass would be compiled again for them."""
        return self._window[:, :width].clone(memory_format=torch.contiguous_format)

    def _adjusted(self, logits: Tensor, places: Tensor) -> Tensor:
        """`logits` [B, N, V] follow the window's tokens at `places` [N], and so the draft up to there."""
        earlier = self._window[:, None].where(self._places <= places[:, None], self._window[:, None, :1])
        return self._sampler.adjusted(logits, self._rounds.made + places, earlier)
