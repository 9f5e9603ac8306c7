"""Remembers a pass's logits. One launch finds each node's likely tokens, and a second adds them to their contexts."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels.drafts import FADE, GROUPS, HASH, SLOTS, Memory, Trees
from sfi_compile.kernels.token_sampling.top_k import in_order

_GROUPS, _SLOTS, _HASH = map(tl.constexpr, (GROUPS, SLOTS, HASH))
_LOG_FADE = tl.constexpr(tuple(map(math.log, FADE)))
_PLACES = tl.constexpr(256)  # of each group, in a tile of logits


@triton.jit
def slot_of(length: tl.tensor, previous: tl.tensor, token: tl.tensor) -> tl.tuple:
    """The slot of the context of that length, and the context itself."""
    previous, token = tl.where(length > 1, previous, 0), tl.where(length > 0, token, 0)
    return tl.maximum((length - 1) * _SLOTS + 1, 0) + (previous * _HASH + token) % _SLOTS, previous << 32 | token


@triton.jit
def unpacked(likely: tl.tensor) -> tl.tuple:
    return (likely & -0x10000).to(tl.float32, bitcast=True), likely & 0xFFFF


@triton.jit
def _packed(chances: tl.tensor, places: tl.tensor) -> tl.tensor:
    return chances.to(tl.int32, bitcast=True) & -0x10000 | places


@triton.jit
def _find_likely(logits: tl.tensor, stride: tl.tensor, vocabulary: tl.tensor, likely: tl.tensor) -> None:
    node, groups = tl.program_id(0).to(tl.int64), tl.arange(0, _GROUPS)
    best = tl.full([_PLACES, _GROUPS], -(2**31), tl.int32)
    for start in range(0, tl.cdiv(vocabulary, _GROUPS), _PLACES):
        places = start + tl.arange(0, _PLACES)[:, None]
        tokens = places * _GROUPS + groups[None, :]
        own = tl.load(logits + node * stride + tokens, tokens < vocabulary, float("-inf")).to(tl.float32)
        best = tl.maximum(best, in_order(own.to(tl.int32, bitcast=True) & -0x10000) & -0x10000 | places)
    keys = tl.max(best, 0)
    tops, _ = unpacked(in_order(keys))
    weights = tl.exp(tops - tl.max(tops))
    chances = weights / tl.sum(weights)
    tl.store(likely + node * _GROUPS + groups, tl.where(chances > 0, _packed(chances, keys & 0xFFFF), 0))


@triton.jit
def _remember(memory: Memory, trees: Trees, likely: tl.tensor, W: tl.constexpr) -> None:
    """One program for each row, node and length of context. The last node with a slot does all for it."""
    row, node, length = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    nodes, groups = tl.arange(0, W), tl.arange(0, _GROUPS)
    slots, contexts = slot_of(
        length, tl.load(trees.previous + row * W + nodes), tl.load(trees.tokens + row * W + nodes)
    )
    slot, context = tl.sum(tl.where(nodes == node, slots, 0)), tl.sum(tl.where(nodes == node, contexts, 0))
    is_real = (nodes < tl.load(trees.sizes + row)) & (tl.load(trees.lengths + row) > 0)
    if tl.max(tl.where(is_real & (slots == slot), nodes, -1)) != node:
        return

    is_own, entry = is_real & (contexts == context), row * (2 * _SLOTS + 1) + slot
    log_fade = tl.where(length == 0, _LOG_FADE[0], tl.where(length == 1, _LOG_FADE[1], _LOG_FADE[2]))
    count = tl.sum(is_own.to(tl.float32))
    weights = tl.where(is_own, tl.exp((count - tl.cumsum(is_own.to(tl.float32))) * log_fade), 0.0)
    old_weight = tl.load(memory.weights + entry) * tl.exp(count * log_fade)
    old_weight = tl.where(tl.load(memory.contexts + entry) == context, old_weight, 0.0)
    old, old_places = unpacked(tl.load(memory.likely + entry * _GROUPS + groups))
    new, places = unpacked(tl.load(likely + (row * W + nodes[:, None]) * _GROUPS + groups[None, :], is_own[:, None], 0))
    old, new, total = old * old_weight, new * weights[:, None], old_weight + tl.sum(weights)
    best = tl.maximum(_packed(old, old_places), tl.max(_packed(new, places), 0)) & 0xFFFF
    sums = tl.where(old_places == best, old, 0.0) + tl.sum(tl.where(places == best[None, :], new, 0.0), 0)
    tl.debug_barrier()
    tl.store(memory.likely + entry * _GROUPS + groups, _packed(sums / total, best))
    tl.store(memory.weights + entry, total)
    tl.store(memory.contexts + entry, context)


def recycle(memory: Memory, trees: Trees, logits: Tensor, vocabulary: int) -> None:
    rows, width = trees.tokens.shape
    logits, likely = logits.contiguous(), logits.new_empty(rows, width, GROUPS, dtype=torch.int32)
    _find_likely[(rows * width,)](logits, logits.shape[2], min(vocabulary, logits.shape[2]), likely, num_warps=16)
    _remember[rows, width, len(FADE)](memory, trees, likely, W=width)
