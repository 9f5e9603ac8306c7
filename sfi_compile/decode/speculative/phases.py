"""The phases of a round that has a draft. Each changes only tensors on the device, so that a CUDA graph can hold it.

A draft step and a verification draw with the same random numbers. A drafted token stands if the verification chooses
it after its parent, so the output is what plain steps would have chosen from those logits.
"""

from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from sfi_compile.decode.engine.extras import Extras
from sfi_compile.decode.engine.forward import Forward
from sfi_compile.decode.engine.layers import Layers
from sfi_compile.decode.engine.rounds import Outcome, Rounds
from sfi_compile.decode.speculative.costs import Verification
from sfi_compile.decode.speculative.paths import Paths
from sfi_compile.decode.speculative.planner import Planner, RoundPlan
from sfi_compile.decode.speculative.recycled import likely_tokens
from sfi_compile.kernels.attention import MOST_QUERIES
from sfi_compile.runtime.draft_weights import DraftWeights

Likely = tuple[Tensor, Tensor]  # as `likely_tokens` gives them


class Phases:
    def __init__(
        self, rounds: Rounds, layers: Layers, extras: Extras, paths: Paths | None, weights: DraftWeights | None
    ) -> None:
        """Without `paths`, drafts must be chains."""
        self.layers, self.extras, self.paths, self.weights = layers, extras, paths, weights
        self._rounds, self._sampler, self._batch = rounds, rounds.sampler, rounds.batch
        self._places = torch.arange(MOST_QUERIES, device=rounds.newest.device)
        self._plan = rounds.newest.new_zeros(5, len(rounds.newest), MOST_QUERIES)
        # The window holds the newest token, which is not yet fed, then the draft, and then the newest again.
        self.window, self._parents, self._depths, self._ancestors, sizes = self._plan
        self._counts, self._steps = sizes[:, 0], sizes[:, 1]
        self._draft_step = rounds.newest.new_zeros(1)
        self.planner: Planner | None = None  # of the last call that had no seed

    def load(self, plan: RoundPlan) -> None:
        table = np.zeros(self._plan.shape, np.uint64)
        table[3] = 1
        for row, (tree, steps) in enumerate(zip(plan.trees, plan.steps, strict=True)):
            size = tree.size_within(plan.width)
            table[0, row], table[4, row, :2] = tree.tokens[0], (size - 1, steps)
            table[:4, row, :size] = [each[:size] for each in (tree.tokens, tree.parents, tree.depths, tree.ancestors)]
        self._plan.copy_(torch.from_numpy(table.view(np.int64)), non_blocking=True)

    def begin_draft(self) -> None:
        self._draft_step.zero_()

    def draft_step(self, forward: Forward, draft: str) -> None:
        step, window = self._draft_step, self.window
        drafts = (self._steps > step) & (self._batch.lengths > 0)
        batch = self._batch._replace(lengths=((self._batch.lengths + step) * drafts).int())
        with self.layers.using(draft), nullcontext() if self.weights is None else self.weights.in_use():
            logits = forward(window.index_select(1, step), batch)
        earlier = window.where(self._places <= step, window[:, :1])[:, None] if self._sampler.stages.penalises else None
        tokens = self._sampler.choose(logits, self._rounds.made + step, earlier)
        step += 1
        window.index_copy_(1, step, tokens)

    def score(self, forward: Forward, verification: Verification) -> tuple[Tensor, list[Tensor], Likely]:
        """The logits at each node, the recurrent states after each, and the likely tokens."""
        # Even a single row must lose the plan's strides, or the pass would be compiled again for them.
        window, depths, ancestors = (
            each[:, : verification.width].clone(memory_format=torch.contiguous_format)
            for each in (self.window, self._depths, self._ancestors)
        )
        counts = (self._counts * (self._batch.lengths > 0)).int()
        lengths, queries = self._batch.lengths + counts, counts + 1
        with self.layers.using(verification):
            logits = forward(
                window, self._batch._replace(lengths=lengths, queries=queries, ancestors=ancestors), depths
            )
        return logits, forward.history, likely_tokens(logits[..., : forward.vocabulary])

    def verify(self, forward: Forward, verification: Verification) -> tuple[Outcome, Likely]:
        logits, history, likely = self.score(forward, verification)
        places = self._places[: verification.width]
        window, parents, depths, ancestors, _ = self._plan[..., : verification.width]
        sees = ancestors[..., None] >> places & 1 != 0
        earlier = window[:, None].where(sees, window[:, None, :1]) if self._sampler.stages.penalises else None
        chosen = self._sampler.choose(logits, self._rounds.made + depths, earlier)
        reported = self._sampler.reported(chosen)
        fails = (reported.gather(1, parents) != window) & (depths > 0)
        # Siblings differ, so the nodes that stand are one path. Padding has the root's depth, and adds nothing.
        accepted, last = depths.masked_fill((sees & fails[:, None]).any(2), 0).max(1, keepdim=True)
        on_path = ancestors.gather(1, last) >> places & 1
        paths = torch.searchsorted(on_path.cumsum(1), places.minimum(accepted), right=True)
        self.keep(history, paths, accepted[:, 0], self._batch.lengths)
        self._rounds.take(chosen.gather(1, paths), accepted + 1)
        return Outcome(torch.cat([reported.gather(1, paths), accepted], 1), logits, paths), likely

    def keep(self, history: list[Tensor], paths: Tensor, accepted: Tensor, lengths: Tensor) -> None:
        """Leaves K, V and recurrent state as steps along the `paths` [B, W] would have. `lengths` end at the roots."""
        self.extras.roll_to(history, accepted, lengths > 0)
        if self.paths is not None:
            self.paths.keep(lengths, paths)
