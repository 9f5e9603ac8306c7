"""The phases of a round that has a draft. Each changes only tensors on the device, so that a CUDA graph can hold it.

Every pass feeds a tree, and a node stands if the pass chooses it after its parent. A verification's tokens are taken. A
draft step's are added to a chain, from which the verification's tree starts. Both draw with the same random numbers.
"""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from sfi_compile.decode.engine.extras import Extras
from sfi_compile.decode.engine.forward import Forward
from sfi_compile.decode.engine.layers import Layers
from sfi_compile.decode.engine.rounds import Outcome, Rounds
from sfi_compile.decode.speculative.costs import Draft, Verification
from sfi_compile.decode.speculative.paths import Paths
from sfi_compile.decode.speculative.planner import Planner
from sfi_compile.kernels import kernels_for
from sfi_compile.kernels.attention import MOST_QUERIES
from sfi_compile.kernels.drafts import Memory, Trees
from sfi_compile.runtime.draft_weights import DraftWeights


class Scored(NamedTuple):
    trees: Trees
    logits: Tensor  # [B, W, V]
    history: list[Tensor]  # the recurrent states after each node


class Phases:
    def __init__(
        self, rounds: Rounds, layers: Layers, extras: Extras, paths: Paths | None, weights: DraftWeights | None
    ) -> None:
        """Without `paths`, trees are chains."""
        self.layers, self.extras, self.paths, self.weights = layers, extras, paths, weights
        self._rounds, self._sampler, self._batch = rounds, rounds.sampler, rounds.batch
        rows, device = len(rounds.newest), rounds.newest.device
        self._kernels, self._places = kernels_for(device), torch.arange(MOST_QUERIES, device=device)
        self._memory = Memory.allocate(rows, layers.capacity + 2 * MOST_QUERIES, device)
        rounds.text = self._memory.text
        # The most tokens that steps may draft for each row in this round, how many they have, and in how many steps.
        self._drafts = rounds.newest.new_zeros(3, rows)
        self._quotas, self._chains, self._steps = self._drafts
        self.facts = rounds.newest.new_zeros(4, rows)  # as `Facts` has them
        self.planner: Planner | None = None  # of the last call that had no seed

    def begin(self, prompts: list[Tensor]) -> None:
        self._memory.contexts.fill_(-1)
        self._drafts.zero_()
        for text, ids in zip(self._memory.text, prompts, strict=True):
            text[: len(ids)] = ids

    def look(self) -> None:
        self.facts[0] = self._kernels.look_up(self._memory.text, self._batch.lengths) >> 32

    def set_quotas(self, quotas: list[int]) -> None:
        self._quotas.copy_(torch.tensor(quotas, device="cpu"), non_blocking=True)

    def draft_step(self, forward: Forward, draft: Draft) -> None:
        lengths, chains, rooms = self._batch.lengths, self._chains, self._quotas - self._chains
        drafts = (rooms > 0) & (lengths > 0)
        roots = (lengths + chains) * drafts
        with nullcontext() if self.weights is None else self.weights.in_use():
            scored = self._score(forward, draft, roots, torch.zeros_like(chains), rooms)
        chosen = self._choose(scored, chains[:, None])
        paths, accepted = self._accept(scored.trees, chosen)
        if self.paths is not None and draft.width > 1:
            self.paths.keep(roots, paths)
        self._memory.text.scatter_(
            1, (lengths + chains)[:, None] + self._places[: draft.width], chosen.gather(1, paths)
        )
        chains += (accepted[:, 0] + 1) * drafts
        self._steps += drafts

    def score(self, forward: Forward, verification: Verification) -> Scored:
        """A verification's pass. Each node takes a position of the cache, which has room only for its row's limit."""
        scored = self._score(forward, verification, self._batch.lengths, self._chains, self._rounds.left)
        self.facts[1], self.facts[2:] = scored.trees.sizes - 1, self._drafts[1:]
        self._drafts.zero_()
        return scored

    def verify(self, forward: Forward, verification: Verification) -> Outcome:
        scored = self.score(forward, verification)
        reported = self._sampler.reported(chosen := self._choose(scored))
        paths, accepted = self._accept(scored.trees, reported)
        self.keep(scored, paths, accepted[:, 0], self._batch.lengths)
        self._rounds.take(chosen.gather(1, paths), accepted + 1)
        self.look()
        return Outcome(torch.cat([reported.gather(1, paths), accepted], 1), scored.logits, paths)

    def keep(self, scored: Scored, paths: Tensor, accepted: Tensor, roots: Tensor) -> None:
        """Leaves K, V and recurrent state as steps along the `paths` [B, W] would have."""
        self.extras.roll_to(scored.history, accepted, roots > 0)
        if self.paths is not None:
            self.paths.keep(roots, paths)

    def _score(
        self, forward: Forward, phase: Draft | Verification, roots: Tensor, chains: Tensor, rooms: Tensor
    ) -> Scored:
        kernels, memory = self._kernels, self._memory
        matches = kernels.look_up(memory.text, roots + chains)
        trees = kernels.grow(memory, matches, roots, chains, rooms, phase.width, self.paths is not None)
        batch = self._batch._replace(lengths=trees.lengths)
        with self.layers.using(phase):
            if phase.width == 1:
                logits = forward(trees.tokens, batch)
            else:
                logits = forward(
                    trees.tokens, batch._replace(queries=trees.sizes, ancestors=trees.ancestors), trees.depths
                )
        kernels.recycle(memory, trees, logits, forward.vocabulary)
        return Scored(trees, logits, forward.history)

    def _choose(self, scored: Scored, chains: Tensor | None = None) -> Tensor:
        """The token after each node, whose root comes after so many drafted tokens [B, 1]."""
        trees, counts, earlier = scored.trees, self._rounds.made + scored.trees.depths, None
        if self._sampler.stages.penalises:
            earlier = trees.tokens[:, None].where(self._sees(trees), trees.tokens[:, None, :1])
            if chains is not None:
                places = (self._batch.lengths[:, None] - 1 + self._places.minimum(chains)).clamp(min=0)
                drafted = self._memory.text.gather(1, places)
                earlier = torch.cat([earlier, drafted[:, None].expand(-1, earlier.shape[1], -1)], 2)
        return self._sampler.choose(scored.logits, counts if chains is None else counts + chains, earlier)

    def _accept(self, trees: Trees, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """The nodes that stand [B, W], with the last one repeated, and how many follow the root [B, 1]."""
        places = self._places[: chosen.shape[1]]
        fails = (chosen.gather(1, trees.parents) != trees.tokens) & (trees.depths > 0)
        # Siblings differ, so those that stand are one path. Padding has the root's depth, and adds nothing.
        accepted, last = trees.depths.masked_fill((self._sees(trees) & fails[:, None]).any(2), 0).max(1, keepdim=True)
        on_path = trees.ancestors.gather(1, last) >> places & 1
        return torch.searchsorted(on_path.cumsum(1), places.minimum(accepted), right=True), accepted

    def _sees(self, trees: Trees) -> Tensor:
        return trees.ancestors[..., None] >> self._places[: trees.tokens.shape[1]] & 1 != 0
