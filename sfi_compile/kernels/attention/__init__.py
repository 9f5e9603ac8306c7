"""Attention over the cache: for one token a row, for a few, or over a latent store. Each splits K and V, and merges."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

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
