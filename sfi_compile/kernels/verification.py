"""What the kernel that verifies a draft reads and writes. Shapes are as in buffers.py, with W query tokens a row.

Which query's evidence the Selector needs is known only after the last layer, so every query's is kept until then. For
that to be small, a group's weights are summed and stored as one byte. Their softmax's denominators are not known before
the pass ends, so they are taken over a few *landmarks* instead: a row's first positions and its newest.
"""

from dataclasses import dataclass

from torch import Tensor

MOST_QUERIES = 16
LANDMARKS, FIRST_LANDMARKS = 32, 4
LEAST_ON_LANDMARKS = 1e-30  # of the weights, which keeps their ratio to it finite
STEPS_PER_NAT = 8
LEAST_LOG_MASS = -20.0  # what a byte of 0 stands for


@dataclass(frozen=True)
class Verification:
    """One layer's inputs. The cache holds no padding, and the queries' own K and V are in it."""

    query: Tensor  # [B, H * G, W, D]
    keys: Tensor  # [B, H, T, D]
    values: Tensor  # [B, H, T, E]
    scale: float
    starts: Tensor  # [B]: the first query's position
    ends: Tensor  # [B]: one past the last query's, or 0 for a row that reads nothing; later queries are padding
    masses: Tensor | None  # [B, H, at least W, capacity], uint8: filled with each query's evidence
    key_norms: Tensor | None  # [B, H, capacity]: filled too
    upcoming: Tensor | None = None  # only a hint: the weight that is read next
