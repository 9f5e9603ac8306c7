"""The first and last kernel of a step: who goes slow, and what to remember for the next step."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class BoundaryTable:
    """A state machine over token ids. The state is odd after a boundary token."""

    token_class: Tensor  # [vocabulary]; ids past the end are of class 0
    next_state: Tensor  # [classes, states]

    def to(self, device: torch.device) -> "BoundaryTable":
        return BoundaryTable(self.token_class.to(device), self.next_state.to(device))
