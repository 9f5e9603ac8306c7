"""The parts of a round that has a draft. Each changes only tensors on the device, so that a CUDA graph can hold it."""

import torch
from torch import Tensor

from sfi_compile.decode.exact.acceptance import accept_by_rejection, count_leading
from sfi_compile.decode.exact.planner import RoundPlan
from sfi_compile.decode.extras import Extras
from sfi_compile.decode.forward import Forward
from sfi_compile.decode.layers import Layers
from sfi_compile.decode.rounds import Outcome, Rounds
from sfi_compile.kernels.verification import MOST_QUERIES


class Parts:
    def __init__(self, rounds: Rounds, layers: Layers, extras: Extras, in_lockstep: bool) -> None:
        self.extras, self.in_lockstep = extras, in_lockstep
        self._rounds, self._sampler, self._batch, self.layers = rounds, rounds.sampler, rounds.batch, layers
        rows, device = len(rounds.newest), rounds.newest.device
        self._places = torch.arange(MOST_QUERIES, device=device)
        self._plan = rounds.newest.new_zeros(rows, 2 + MOST_QUERIES)
        # The window holds the newest token, which is not yet fed, and then the draft.
        self._counts, self._by_model, self._window = self._plan[:, 0], self._plan[:, 1], self._plan[:, 2:]
        self._accepted = rounds.newest.new_zeros(rows)  # in the last verification
        self._draft_step = rounds.newest.new_zeros(1)
        # The chances that fast steps drew with. Without them, a draft stands if it is the dense model's own choice.
        self._drafted: Tensor | None = None
        if self._sampler.stages.samples and not (self._sampler.stages.is_seeded or in_lockstep):
            self._drafted = torch.zeros(rows, MOST_QUERIES - 1, len(self._sampler.is_end), device=device)
        self.is_warm = False

    def warm_up(self, forward: Forward, width: int) -> None:
        """Compiles the verifying pass if need be, so that a warm-up call does, and a refusal comes before any token."""
        if not self.is_warm:
            nothing = torch.zeros_like(self._batch.lengths)
            forward(self._fed(width), self._batch._replace(lengths=nothing, queries=nothing.clone()))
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
        logits, (made, earlier) = forward(self._window.index_select(1, step), batch), self._after(step)
        if self._drafted is None:
            tokens = self._sampler.choose(logits, made, earlier)
        else:
            chances = self._sampler.chances(self._sampler.adjusted(logits, made, earlier))
            self._drafted.index_copy_(1, step, chances)
            tokens = self._sampler.draw(chances, made)
        step += 1
        self._window.index_copy_(1, step, tokens.where(drafts[:, None], self._window.index_select(1, step)))

    def run_densely(self, forward: Forward, width: int) -> tuple[Tensor, list[Tensor], Tensor]:
        """The logits, the recurrent states after each token, and the tokens that were fed."""
        window, is_running = self._fed(width), self._batch.lengths > 0
        lengths, queries = (((each + self._counts) * is_running).int() for each in (self._batch.lengths, 1))
        return forward(window, self._batch._replace(lengths=lengths, queries=queries)), forward.history, window

    def verify(self, forward: Forward, width: int) -> Outcome:
        logits, history, window = self.run_densely(forward, width)
        sampler, counts, drafts = self._sampler, self._counts, window[:, 1:]
        made, earlier = self._after(self._places[:width])
        if self._drafted is None:
            chosen = sampler.choose(logits, made, earlier)
            reported = sampler.reported(chosen)
            accepted = count_leading(reported[:, :-1] == drafts, counts)
            last, shown = chosen.gather(1, accepted), reported.gather(1, accepted)
        else:
            # A look-up drafts its token with certainty.
            drafted = self._drafted[:, : width - 1] * self._by_model[:, None, None]
            drafted.scatter_add_(2, drafts[..., None], (1.0 - self._by_model)[:, None, None].expand(-1, width - 1, 1))
            dense = sampler.chances(sampler.adjusted(logits, made, earlier))
            accepted, last = accept_by_rejection(dense, drafted, drafts, counts, self._rounds.made, sampler)
            shown = sampler.reported(last)
        self.roll_to(history, accepted[:, 0], self._batch.lengths > 0)
        stands, drafts = self._places[:width] < accepted, window.roll(-1, 1)
        self._rounds.take(drafts.where(stands, last), accepted + 1)
        return Outcome(torch.cat([drafts.where(stands, shown), accepted], 1), logits)

    def roll_to(self, history: list[Tensor], accepted: Tensor, is_running: Tensor) -> None:
        self._accepted.copy_(accepted)
        self.extras.roll_to(history, accepted, is_running)

    def _fed(self, width: int) -> Tensor:
        """Even a single row must lose the window's strides, or the pass would be compiled again for them."""
        return self._window[:, :width].clone(memory_format=torch.contiguous_format)

    def _after(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """For the window's tokens at `places` [N]: the counts of new tokens [B, N], and the draft up to each."""
        earlier = self._window[:, None].where(self._places <= places[:, None], self._window[:, None, :1])
        return self._rounds.made + places, earlier
