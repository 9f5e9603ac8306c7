"""Top-k, top-p and min-p as transformers applies them, and the draw. Logits are [B, N, V]."""

from typing import NamedTuple

from torch import Tensor

LONGEST_SHORTLIST = 256  # that the kernel takes


class Cuts(NamedTuple):
    """Each is [B, 1, 1]."""

    last_of_top_k: Tensor
    temperature: Tensor
    top_p: Tensor
    min_p: Tensor
