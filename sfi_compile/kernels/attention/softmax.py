"""The online softmax that a program runs over part of one head's positions, for a tile whose lines are queries."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels.attention import LOWEST_LOGIT, Attention
from sfi_compile.kernels.common.addressing import Cache, tile_side

TILE_POSITIONS = 64  # as timed on an H100 for heads of 128 16-bit elements
_LOWEST_LOGIT = tl.constexpr(LOWEST_LOGIT)


class Query(NamedTuple):
    """An `Attention`'s query and the terms of its logits. Each tensor is followed by its strides."""

    data: Tensor
    row: int
    head: int
    token: int
    element: int
    bias: Tensor | None
    bias_row: int
    bias_head: int
    bias_position: int
    scale: float
    cap: float | None
    G: tl.constexpr
    LINES: tl.constexpr  # of a head, for the kernels that are compiled for each width
    BIAS_PER_HEAD: tl.constexpr


def query_of(attention: Attention, lines: int | None = None) -> Query:
    query, bias, cap = attention.query, attention.bias, attention.cap
    terms = (bias, *((0, 0, 0) if bias is None else bias.stride()), float(attention.scale), cap and float(cap))
    constants = map(tl.constexpr, (attention.group, lines, bias is not None and bias.shape[1] > 1))
    return Query._make((query, *query.stride(), *terms, *constants))


def lines_for(attention: Attention) -> int:
    """The lines of a tile of a head's queries. Over codes they are not padded, since each must be rotated."""
    return tile_side(attention.lines) if attention.view.codes is None else triton.next_power_of_2(attention.lines)


def tile_positions(attention: Attention) -> int:
    """The positions in a tile. Wider heads and larger groups get fewer."""
    widest = tile_side(max(attention.query.shape[3], attention.view.values.shape[3])) * attention.query.element_size()
    return max(16, TILE_POSITIONS // max(1, widest // 256) // max(1, tile_side(attention.lines) // 32))


@triton.jit
def load_query(
    query: Query, cache: Cache, index: tl.tensor, members: tl.tensor, tokens: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """The queries of one head. `index` numbers it among all rows' heads, and `members` its query heads."""
    lines = index // cache.H * query.row + (index % cache.H * query.G + members) * query.head + tokens * query.token
    dims = tl.arange(0, cache.BLOCK_D)[None, :]
    return tl.load(query.data + lines[:, None] + dims * query.element, live[:, None] & (dims < cache.D), 0.0)


@triton.jit
def load_lines(query: Query, cache: Cache, index: tl.tensor, lines: tl.tensor) -> tl.tensor:
    tokens = lines // query.G if query.LINES > query.G else 0
    return load_query(query, cache, index, lines - tokens * query.G, tokens, lines < query.LINES)


@triton.jit
def empty_softmax(LINES: tl.constexpr, BLOCK_E: tl.constexpr) -> tl.tuple:
    """Each line's running maximum, sum of weights, and weighted sum of values."""
    top = tl.full([LINES], float("-inf"), tl.float32)
    return top, tl.zeros([LINES], tl.float32), tl.zeros([LINES, BLOCK_E], tl.float32)


@triton.jit
def tile_logits(
    query: Query, q: tl.tensor, k: tl.tensor, unit: tl.tensor, origin: tl.tuple, positions: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """The logits of a tile of keys, which `unit` multiplies."""
    logits = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee") * (query.scale * unit)
    return with_terms(
        query, logits, origin[2], origin[3], tl.arange(0, q.shape[0])[:, None], positions[None, :], live[None, :]
    )


@triton.jit
def capped(query: Query, logits: tl.tensor) -> tl.tensor:
    if query.cap is not None:
        logits = (2 * tl.sigmoid(2 * logits / query.cap) - 1) * query.cap
    return logits


@triton.jit
def with_terms(
    query: Query,
    logits: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    members: tl.tensor,
    positions: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:
    """The logits, capped and biased. The last three arguments broadcast to `logits`."""
    logits = capped(query, logits)
    if query.bias is not None:
        sources = query.bias + row * query.bias_row + positions * query.bias_position
        if query.BIAS_PER_HEAD:
            sources += (head * query.G + tl.minimum(members, query.G - 1)) * query.bias_head
        logits += tl.load(sources, live, 0.0).to(tl.float32)
        logits = tl.where(logits < _LOWEST_LOGIT, _LOWEST_LOGIT, logits)
    return tl.where(live, logits, float("-inf"))


@triton.jit
def in_path(ancestors: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Whether each line's token, by its `ancestors`, sees those places of its tree. All see what is before the root."""
    bits = (ancestors[:, None] >> tl.minimum(tl.maximum(places, 0), 63)[None, :].to(tl.int64)) & 1
    return (places < 0)[None, :] | (bits != 0)


@triton.jit
def absorb(
    top: tl.tensor, total: tl.tensor, weighted: tl.tensor, logits: tl.tensor, v: tl.tensor, scales: tl.tensor = None
) -> tl.tuple:
    """The running softmax after one more tile, whose values any `scales` multiply."""
    new_top = tl.maximum(top, tl.max(logits, 1))
    shrink = tl.exp(top - new_top)
    weights = tl.exp(logits - new_top[:, None])
    scaled = weights if scales is None else weights * scales[None, :]
    weighted = tl.dot(scaled.to(v.dtype), v, weighted * shrink[:, None], input_precision="ieee")
    return new_top, total * shrink + tl.sum(weights, 1), weighted
