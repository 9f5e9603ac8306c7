"""The online softmax that fast and slow attention share.

A program attends over part of one head's positions with all G query heads at once, and leaves a normalised partial
result. A second kernel merges a head's partials.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from sfi_compile.kernels.buffers import Attention, Partials


@dataclass(frozen=True)
class Tiling:
    """How to cut up the work, for heads of 128 16-bit elements. Wider heads get fewer positions per tile."""

    positions: int
    warps: int
    stages: int
    programs_per_sm: int


def launch_arguments(attention: Attention, partials: Partials, tiling: Tiling) -> dict[str, Any]:
    """The keyword arguments that both attention kernels take."""
    _, head_count, _, head_size = attention.keys.shape
    group = attention.query.shape[1] // head_count
    # tl.dot needs at least 16 along each side.
    block_g, block_d = (max(16, triton.next_power_of_2(size)) for size in (group, head_size))
    widening = max(1, block_d * attention.keys.element_size() // 256) * max(1, block_g // 32)
    return {
        "query": attention.query,
        "query_strides": attention.query.stride(),
        "keys": attention.keys,
        "key_strides": attention.keys.stride(),
        "values": attention.values,
        "value_strides": attention.values.stride(),
        "bias": attention.bias,
        "bias_strides": (0, 0) if attention.bias is None else attention.bias.stride(),
        "scale": attention.scale,
        "part_outputs": partials.outputs,
        "part_log_sums": partials.log_sums,
        "H": head_count,
        "G": group,
        "D": head_size,
        "BLOCK_G": block_g,
        "BLOCK_D": block_d,
        "BLOCK_N": max(16, tiling.positions // widening),
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
    }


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
    bias: tl.tensor,
    bias_strides: tl.tuple,
    row: tl.tensor,
    positions: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:
    logits = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
    if bias is not None:
        offsets = row * bias_strides[0] + positions * bias_strides[1]
        logits += tl.load(bias + offsets, mask=live, other=0.0).to(tl.float32)[None, :]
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


@triton.jit
def partial_shares(part_log_sums: tl.tensor, entries: tl.tensor, live: tl.tensor) -> tl.tuple:
    """Each partial's share of one query head's softmax, and the logarithm of the whole sum."""
    log_sums = tl.load(part_log_sums + entries, mask=live, other=float("-inf"))
    top = tl.max(log_sums)
    weights = tl.exp(log_sums - tl.where(top == float("-inf"), 0.0, top))
    total = tl.maximum(tl.sum(weights), 1.0)
    return weights / total, top + tl.log(total)


@triton.jit
def merge_outputs(
    part_outputs: tl.tensor, entries: tl.tensor, live: tl.tensor, shares: tl.tensor, dims: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    offsets = entries[:, None] * D + dims[None, :]
    return tl.sum(
        shares[:, None] * tl.load(part_outputs + offsets, mask=live[:, None] & (dims < D)[None, :], other=0.0), 0
    )
