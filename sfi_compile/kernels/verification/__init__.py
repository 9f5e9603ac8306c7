"""Dense causal attention for a few tokens a row, which also leaves each one's evidence for the Selector.

Which token's evidence the Selector needs is known only after the last layer, so every token's is kept until then. For
that to be small, a group's weights are summed and stored as one byte. Their softmax's denominators are not known before
the pass ends, so they are taken over a few *landmarks* instead: a row's first positions and its newest.
"""

from typing import NamedTuple

from torch import Tensor

MOST_QUERIES = 16
LANDMARKS, FIRST_LANDMARKS = 32, 4
LEAST_ON_LANDMARKS = 1e-30  # of the weights, which keeps their ratio to it finite
STEPS_PER_NAT = 8
LEAST_LOG_MASS = -20.0  # what a byte of 0 stands for


class Masses(NamedTuple):
    """By rank."""

    data: Tensor  # [H, MOST_QUERIES, N], uint8
    key_norms: Tensor | None  # [H, N]
    size: int  # N
