"""Attention for one token a row, for a few, over a shared prefix or a latent store. All split and merge."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sfi_compile import kernels
from sfi_compile.kernels.common.step import next_power_of_2
from sfi_compile.kernels.common.view import KVView

LOWEST_LOGIT = -1e30  # of a position that only some heads may see; -inf would turn a running maximum into NaN
MOST_QUERIES = 64  # tokens a row, in multi-query attention


@dataclass(frozen=True)
class Attention:
    """One layer's inputs."""

    query: Tensor  # [B, H * G, W, D], of K's and V's dtype or a wider one
    view: KVView
    scale: float
    new: KVView | None = None  # [B, H, W, D] and so on: this step's K and V, if they are not yet in `view`
    bias: Tensor | None = None  # [B, 1 or H * G, T], by position, added to the logits after the cap
    cap: float | None = None  # a logit x becomes cap * tanh(x / cap)
    sink_logits: Tensor | None = None  # [B, H * G]: one more term of each softmax, with no value
    upcoming: Tensor | None = None  # only a hint: the weight that is read next
    output: Tensor | None = None  # for the result, if the caller has a place for it; as `empty_output` lays it out

    @property
    def group(self) -> int:
        return self.query.shape[1] // self.view.keys.shape[1]

    @property
    def lines(self) -> int:
        return self.query.shape[2] * self.group


class Subset(NamedTuple):
    """What rows read in place of everything, and where those that select leave their logits for the Selector."""

    recent_starts: Tensor  # [B]: a row reads its kept positions, and all from this logical one on; with 0, everything
    kept: Tensor  # [S, H, width]: the logical positions of sink, then those of selected
    width: int
    most_kept: int
    selects: Tensor  # as in `Step`
    offsets: Tensor
    logits: Tensor  # [H, G, N]; float32, since some models' logits are too large for 16 bits to order
    key_norms: Tensor  # [H, N]
    size: int  # N


class Segments(NamedTuple):
    """The spans of logical positions that rows read: each row's own, in order, then the prefixes that groups share.

    All are int32. A span starts at a multiple of `BLOCK`, and is read through its first row's pages.
    """

    rows: Tensor  # [segments, R]: those that read it, and then the first of them again
    counts: Tensor  # [segments], of those
    starts: Tensor  # [segments]
    ends: Tensor  # [segments]; 0 once all its rows have ended
    seats: Tensor  # [B]: the row's place in the flat `rows`, for its prefix; -1 if it shares none


def widening_of(head_size: int, dtype: torch.dtype) -> int:
    """A head's bytes, over those of 128 16-bit elements, for which tiles are tuned."""
    return max(1, next_power_of_2(head_size) * dtype.itemsize // 256)


def most_lines(head_size: int, dtype: torch.dtype, device: torch.device) -> int:
    """The most queries that one program multiplies with a tile of K. Over 64 need Hopper's shared memory."""
    widening = widening_of(head_size, dtype)
    return 128 if widening == 1 and kernels.is_hopper(device) else 64 // widening


def scale_for(query: Tensor, scale: float | None) -> float:
    """The scale of the logits, which is SDPA's own if none is given."""
    return query.shape[3] ** -0.5 if scale is None else scale


def output_of(attention: Attention) -> Tensor:
    if attention.output is not None:
        return attention.output
    return empty_output(attention.query, attention.view.values.shape[3])


def empty_output(query: Tensor, value_size: int) -> Tensor:
    """A tensor [B, H * G, W, E], laid out as the output projection takes it."""
    rows, query_heads, tokens, _ = query.shape
    return query.new_empty(rows, tokens, query_heads, value_size).transpose(1, 2)
