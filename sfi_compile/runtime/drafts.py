"""Exact mode's state: dense steps and verifying passes read everything, and draft steps draw from the sketch."""

from dataclasses import replace

import torch
from torch import Tensor

from sfi_compile.config import Config
from sfi_compile.kernels import Kernels
from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.step import Batch, Policy, Shape
from sfi_compile.kernels.view import Sketch
from sfi_compile.runtime.counters import Counts
from sfi_compile.runtime.state import State


class DraftState:
    """Used as a `State` is. A rejected draft may leave its keys in the sketch, where they only steer later draws."""

    def __init__(self, config: Config, shape: Shape, kernels: Kernels) -> None:
        self.shape = shape
        self.drafting: Policy | None = None  # of the next steps, if they are drafts; it selects no more than `config`
        unread = torch.zeros(len(Counts._fields), dtype=torch.int64, device=shape.device)  # the host counts instead
        self._dense = self._open = State(Config(max_interval=1), shape, kernels, None, unread)
        self._sampled = None if config.max_interval == 1 else State(config, shape, kernels, None, unread)

    def new_sketch(self, blocks: int, positions: int) -> Sketch | None:
        """The next draft step fills it."""
        if self._sampled is None:
            return None
        self._sampled.heads.sketched.zero_()
        self._sampled.policy = replace(self._sampled.policy, selected=0)  # whichever budget is chosen
        return self._sampled.new_sketch(blocks, positions)

    def open(self, batch: Batch) -> None:
        self._open = self._dense
        if self.drafting is not None and self._sampled is not None:
            self._open, self._sampled.policy = self._sampled, self.drafting
        self._open.open(batch)

    def attend(self, layer: int, attention: Attention) -> Tensor:
        state = self._open
        if state.step.batch.queries is None:
            return state.attend(layer, attention)
        state.kernels.prepare(attention, step := state.layer_step(layer))
        return state.kernels.verify(attention, step)

    def close(self) -> None:
        self._open.close()
