"""The phases of a round that has a draft. Each changes only tensors on the device, so that a CUDA graph can hold it.

A draft step and the dense model draw with the same random numbers, and a drafted token stands if both choose it.
"""

from contextlib import nullcontext

import torch
from torch import Tensor

from sfi_compile.decode.engine.extras import Extras
from sfi_compile.decode.engine.forward import Forward
from sfi_compile.decode.engine.layers import Layers
from sfi_compile.decode.engine.rounds import Outcome, Rounds
from sfi_compile.decode.speculative.planner import Planner, RoundPlan
from sfi_compile.kernels.attention import MOST_QUERIES
from sfi_compile.runtime.draft_weights import DraftWeights


class Phases:
    def __init__(
        self, rounds: Rounds, layers: Layers, extras: Extras, is_synchronous: bool, weights: DraftWeights | None
    ) -> None:
        self.extras, self.is_synchronous, self.weights = extras, is_synchronous, weights
        self._rounds, self._sampler, self._batch, self.layers = rounds, rounds.sampler, rounds.batch, layers
        rows, device = len(rounds.newest), rounds.newest.device
        self._places = torch.arange(MOST_QUERIES, device=device)
        self._plan = rounds.newest.new_zeros(rows, 2 + MOST_QUERIES)
        # The window holds the newest token, which is not yet fed, and then the draft.
        self._counts, self._by_model, self._window = self._plan[:, 0], self._plan[:, 1], self._plan[:, 2:]
        self._draft_step = rounds.newest.new_zeros(1)
        self.planner: Planner | None = None  # of the last call that had no seed

    def load(self, plan: RoundPlan) -> None:
        rows = zip(plan.counts, plan.by_model, plan.looked_up, strict=True)
        table = [[count, steps, 0, *tokens, *[0] * (MOST_QUERIES - 1 - len(tokens))] for count, steps, tokens in rows]
        self._plan.copy_(torch.tensor(table, device="cpu"), non_blocking=True)
        self._window[:, :1] = self._rounds.newest
        self._draft_step.zero_()

    def draft_step(self, forward: Forward, draft: str) -> None:
        step = self._draft_step
        drafts = self._by_model > step
        batch = self._batch._replace(lengths=((self._batch.lengths + step) * drafts).int())
        with self.layers.drafting(draft), nullcontext() if self.weights is None else self.weights.in_use():
            logits = forward(self._window.index_select(1, step), batch)
        tokens = self._sampler.choose(logits, *self._after(step))
        step += 1
        self._window.index_copy_(1, step, tokens.where(drafts[:, None], self._window.index_select(1, step)))

    def run_densely(self, forward: Forward, width: int) -> tuple[Tensor, list[Tensor], Tensor]:
        """The logits, the recurrent states after each token, and the tokens that were fed."""
        # Even a single row must lose the window's strides, or the pass would be compiled again for them.
        window = self._window[:, :width].clone(memory_format=torch.contiguous_format)
        is_running = self._batch.lengths > 0
        lengths, queries = (((each + self._counts) * is_running).int() for each in (self._batch.lengths, 1))
        return forward(window, self._batch._replace(lengths=lengths, queries=queries)), forward.history, window

    def verify(self, forward: Forward, width: int) -> Outcome:
        logits, history, window = self.run_densely(forward, width)
        chosen = self._sampler.choose(logits, *self._after(self._places[:width]))
        reported = self._sampler.reported(chosen)
        accepted = (reported[:, :-1] == window[:, 1:]).cumprod(1).sum(1, keepdim=True).minimum(self._counts[:, None])
        self.extras.roll_to(history, accepted[:, 0], self._batch.lengths > 0)
        places = self._places[:width].minimum(accepted)
        self._rounds.take(chosen.gather(1, places), accepted + 1)
        return Outcome(torch.cat([reported.gather(1, places), accepted], 1), logits)

    def _after(self, places: Tensor) -> tuple[Tensor, Tensor | None]:
        """The counts of new tokens [B, N] at the window's `places` [N], and the draft up to each."""
        earlier = None
        if self._sampler.stages.penalises:
            earlier = self._window[:, None].where(self._places <= places[:, None], self._window[:, None, :1])
        return self._rounds.made + places, earlier
