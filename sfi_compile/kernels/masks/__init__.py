"""Fills a step's batch from a mask, for a caller that says nothing of its rows. Row b has slot b."""

from typing import NamedTuple

import torch
from torch import Tensor

PROBES = 8  # keys a row that are compared to see that the cache still holds the same sequence
MASKED_BIAS = -1e8  # float32 keeps nothing of a logit that this is added to


class Trail(NamedTuple):
    """What the last step left beside its batch, by which a row is known to continue it."""

    ends: Tensor  # [B]: one past the last valid position
    closed: Tensor  # [B]: the step ran to its end
    restarts: Tensor  # [B]: steps in a row that did not continue the one before
    probes: Tensor  # [B, H, PROBES, D]: the newest key, and others evenly spread before it


def masked_from(dtype: torch.dtype) -> float:
    """The largest value of a float mask that masks."""
    return max(torch.finfo(dtype).min, MASKED_BIAS)
