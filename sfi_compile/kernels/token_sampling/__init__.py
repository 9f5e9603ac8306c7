"""Token sampling: top-k, top-p and min-p as transformers applies them, and the draw. Logits are [B, N, V].

Its random numbers are a hash of a row's seed, a count and a token. Nothing else changes them.
"""

from typing import NamedTuple

from torch import Tensor

LONGEST_SHORTLIST = 256  # that the kernel takes
# SplitMix64's, as signed numbers.
STRIDE = 0x9E3779B97F4A7C15 - 2**64
MULTIPLIERS = 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64
BELOW_ONE = 1 - 2**-24


class Cuts(NamedTuple):
    """Each row's settings, as [B, 1, 1]."""

    last_of_top_k: Tensor
    temperature: Tensor
    top_p: Tensor
    min_p: Tensor
