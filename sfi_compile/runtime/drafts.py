"""Exact mode's state. Its loop says when to select, so there is no trigger or guard, and a new row reads everything."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from sfi_compile.config import Config
from sfi_compile.kernels import Kernels
from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.step import BLOCK, Batch, Evidence, Heads, Policy, Ranking, Shape, Step
from sfi_compile.kernels.verification import MOST_QUERIES, STEPS_PER_NAT, Masses
from sfi_compile.runtime.selection import rows_of, select_anew, selector_of
from sfi_compile.selectors import LookaheadSelector

_SELECTOR_PASSES = 6  # over a share of the layers each: fewer would need more scratch, and more would not fill a GPU


class DraftState:
    """Used as a `State` is, for steps of one token a row and for verifying passes. Their rows must fit the scratch."""

    def __init__(self, config: Config, shape: Shape, kernels: Kernels) -> None:
        self.shape, self.kernels, self._selector = shape, kernels, selector_of(config)
        self._policy = replace(Policy.of(config), far_limit=None, drift_limit=None)
        self._heads = Heads.allocate(shape, self._policy)
        self._layers = [self._heads.layer(layer) for layer in range(shape.layers)]
        self._slow = self._heads.age.new_zeros(shape.slots, shape.heads)
        self._offsets = self._heads.age.new_zeros(shape.slots)
        self._masses = self._key_norms = None
        if self._policy.is_dense:
            return
        size = shape.heads, MOST_QUERIES, shape.layers, shape.scratch
        self._masses = torch.zeros(size, dtype=torch.uint8, device=shape.device)
        if isinstance(self._selector, LookaheadSelector):
            # With one query head its scores scale as its constants do, so it can read the bytes as they are.
            self._selector = LookaheadSelector(
                **{name: each * STEPS_PER_NAT for name, each in vars(self._selector).items()}
            )
        else:
            self._key_norms = shape.empty(shape.heads, shape.layers, shape.scratch).zero_()
        self._together = 1 if callable(self._selector) else math.ceil(shape.layers / _SELECTOR_PASSES)
        stacked = replace(shape, slots=self._together * shape.slots, scratch=self._together * shape.scratch, group=1)
        self._ranking, self._log_sums = Ranking.allocate(stacked), shape.empty(stacked.slots, shape.heads, 1).zero_()

    def open(self, batch: Batch) -> None:
        self._batch, rows = batch, len(batch.slots)
        if batch.queries is None:
            self._slow[:rows] = batch.is_new[:, None]
        elif self._masses is not None:
            blocks = (batch.lengths + BLOCK - 1) // BLOCK
            self._offsets[:rows] = blocks.cumsum(0) - blocks

    def attend(self, layer: int, attention: Attention) -> Tensor:
        step = Step(self._batch, self._policy, self._layers[layer], self._slow[: len(self._batch.slots)], self._offsets)
        self.kernels.prepare(attention, step)
        if self._batch.queries is None:
            return self.kernels.attend(attention, step, None)
        if self._masses is None:
            return self.kernels.verify(attention, step, None)
        key_norms = None if self._key_norms is None else self._key_norms[:, layer]
        return self.kernels.verify(
            attention, step, Masses(self._masses[:, :, layer], key_norms, self._masses.stride(1))
        )

    def close(self) -> None:
        """A step leaves nothing behind."""

    def select(self, slots: Tensor, lengths: Tensor, tokens: Tensor) -> None:
        """For the last verification's rows: among their first `lengths` positions, by their token number `tokens`.

        The Selector takes several layers at once, as if their rows were one batch.
        """
        if self._masses is None:
            return
        shape, together, offsets = self.shape, self._together, self._offsets[: len(slots)]
        self._heads.recent_start[:, slots] = (lengths - self._policy.recent).clamp(min=0)[:, None]
        layers = torch.arange(together, dtype=torch.int32, device=shape.device)[:, None]
        blocks = torch.arange(shape.scratch // BLOCK, device=shape.device)
        lengths, tokens = lengths.repeat(together), tokens[rows_of(blocks, offsets)]
        batch = Batch((layers * self._heads.age.shape[1] + slots).flatten(), lengths, None, lengths)
        slow, offsets = (lengths > 0).int()[:, None].repeat(1, shape.heads), (layers * len(blocks) + offsets).flatten()
        # Eight bytes an element, since indexing costs by the element.
        masses = self._masses.view(torch.int64).unflatten(3, (len(blocks), -1))
        for first in range(0, shape.layers, together):
            first = min(first, shape.layers - together)  # the last pass may repeat a layer
            own, key_norms = slice(first, first + together), None
            logits = masses[:, :, own][:, tokens, layers, blocks].contiguous().view(torch.uint8).flatten(1)[:, None]
            if self._key_norms is not None:
                logits, key_norms = logits.float() / STEPS_PER_NAT, self._key_norms[:, own].flatten(1).contiguous()
            heads = Heads._make(each[own].flatten(0, 1) if isinstance(each, Tensor) else each for each in self._heads)
            evidence = Evidence(logits, self._log_sums, key_norms, None, logits.shape[2])
            select_anew(
                self.kernels, self._selector, Step(batch, self._policy, heads, slow, offsets), evidence, self._ranking
            )
