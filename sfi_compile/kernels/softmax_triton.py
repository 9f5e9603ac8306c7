"""The online softmax of the attention kernel.

A program attends over part of one head's positions with all G query heads at once, and leaves a normalised partial
result.
"""

import triton
import triton.language as tl

from sfi_compile.kernels.buffers import LOWEST_LOGIT

_LOWEST_LOGIT = tl.constexpr(LOWEST_LOGIT)


@triton.jit
def load_query(
    query: tl.tensor,
    strides: tl.tuple,
    row: tl.tensor,
    head: tl.tensor,
    G: tl.constexpr,
    D: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    members = tl.arange(0, BLOCK_G)[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    offsets = row * strides[0] + (head * G + members) * strides[1] + dims * strides[3]
    return tl.load(query + offsets, mask=(members < G) & (dims < D), other=0.0)


@triton.jit
def load_tile(
    head_base: tl.tensor, strides: tl.tuple, slots: tl.tensor, live: tl.tensor, D: tl.constexpr, BLOCK_D: tl.constexpr
) -> tl.tensor:
    """[len(slots), BLOCK_D] of one head's K or V."""
    dims = tl.arange(0, BLOCK_D)[None, :]
    offsets = slots.to(tl.int64)[:, None] * strides[2] + dims.to(tl.int64) * strides[3]
    return tl.load(head_base + offsets, mask=live[:, None] & (dims < D), other=0.0)


@triton.jit
def empty_softmax(BLOCK_G: tl.constexpr, BLOCK_D: tl.constexpr) -> tl.tuple:
    """Each query head's running maximum, sum of weights, and weighted sum of values."""
    top = tl.full([BLOCK_G], float("-inf"), tl.float32)
    return top, tl.zeros([BLOCK_G], tl.float32), tl.zeros([BLOCK_G, BLOCK_D], tl.float32)


@triton.jit
def tile_logits(
    q: tl.tensor,
    k: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    bias: tl.tensor,
    bias_starts: tl.tensor,
    bias_stride: tl.tensor,
    positions: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:
    """`bias_starts` is where each query head's bias starts, [BLOCK_G, 1], or one number for all."""
    logits = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee") * scale
    if cap is not None:
        logits = (2 * tl.sigmoid(2 * logits / cap) - 1) * cap
    if bias is not None:
        offsets = bias_starts + positions[None, :] * bias_stride
        logits += tl.load(bias + offsets, mask=live[None, :], other=0.0).to(tl.float32)
        logits = tl.where(logits < _LOWEST_LOGIT, _LOWEST_LOGIT, logits)
    return tl.where(live[None, :], logits, float("-inf"))


@triton.jit
def absorb(top: tl.tensor, total: tl.tensor, weighted: tl.tensor, logits: tl.tensor, v: tl.tensor) -> tl.tuple:
    """Add a tile. Also returns its weights, and the factor by which earlier weights shrank."""
    new_top = tl.maximum(top, tl.max(logits, 1))
    shrink = tl.exp(top - new_top)
    weights = tl.exp(logits - new_top[:, None])
    weighted = tl.dot(weights.to(v.dtype), v, weighted * shrink[:, None], input_precision="ieee")
    return new_top, total * shrink + tl.sum(weights, 1), weighted, weights, shrink


@triton.jit
def store_partial(
    part_outputs: tl.tensor,
    part_log_sums: tl.tensor,
    slot: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    weighted: tl.tensor,
    G: tl.constexpr,
    D: tl.constexpr,
) -> None:
    members = tl.arange(0, weighted.shape[0])
    dims = tl.arange(0, weighted.shape[1])[None, :]
    # The largest weight is 1, so only an empty part has a smaller total.
    total = tl.maximum(total, 1.0)
    tl.store(part_log_sums + slot * G + members, top + tl.log(total), mask=members < G)
    offsets = (slot * G + members[:, None]) * D + dims
    tl.store(part_outputs + offsets, weighted / total[:, None], mask=(members[:, None] < G) & (dims < D))
