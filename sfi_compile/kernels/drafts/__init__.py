"""Draft trees, as in RACER: a look-up in the row's text, joined with the tokens that earlier logits found likely.

All of it runs on the device, so the host can queue a round before it has seen the last one's tokens.

Token t belongs to *group* t % `GROUPS`, and a set of likely tokens has the best of each group. So no top-k is needed,
and sets merge element by element. Each is an int32: the upper half of its float32 chance, and below that t // `GROUPS`.

A row remembers the running mean of those sets after each *context*: its last two tokens, its last one, or none.
"""

from typing import NamedTuple

import torch
from torch import Tensor

GROUPS = 64
LONGEST_MATCH = 32  # tokens that a look-up compares
SLOTS = 2048  # for each length of context; a context takes its slot from any other
HASH = 40503
# By a context's tokens: its share of the chance that longer ones leave, and what each new set leaves of older ones'
# weight. These and a look-up's chances were fitted to SmolLM3-3B's chat answers and code.
TRUST = (0.5, 0.55, 0.5)
FADE = (0.95, 0.6, 0.45)
DOUBT = (3.0, 12.0)  # a and b: after a match of m tokens, the next is right with a chance of m² / (m² + a m + b)


class Memory(NamedTuple):
    """What the rows have seen in one call."""

    text: Tensor  # [B, T], int64: each row's tokens, and past its length any that draft steps have added
    contexts: Tensor  # [B, 2 * SLOTS + 1], int64: the two tokens of each slot's, or -1
    weights: Tensor  # [B, 2 * SLOTS + 1], float32: the sum of its sets' weights
    likely: Tensor  # [B, 2 * SLOTS + 1, GROUPS], int32

    @classmethod
    def allocate(cls, rows: int, length: int, device: torch.device) -> "Memory":
        text, by_slot = torch.zeros(rows, length, dtype=torch.int64, device=device), (rows, 2 * SLOTS + 1)
        weights = text.new_zeros(by_slot, dtype=torch.float32)
        likely = text.new_zeros(*by_slot, GROUPS, dtype=torch.int32)
        return cls(text, text.new_full(by_slot, -1), weights, likely)


class Trees(NamedTuple):
    """Each row's tree. Node 0 is the root, a parent comes before its children, and padding repeats the root."""

    tokens: Tensor  # [B, W], int64, as are the next four
    previous: Tensor  # the token before each
    parents: Tensor
    depths: Tensor
    ancestors: Tensor  # as in `Batch`
    sizes: Tensor  # [B], int32: its nodes; 1 for a row that has ended
    lengths: Tensor  # [B], int32: the row's, with all of them; 0 for such a row
