"""Grows each row's tree, with one program a row. The children of all its nodes stay in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels.drafts import DOUBT, GROUPS, SLOTS, TRUST, Memory, Trees
from sfi_compile.kernels.drafts.recycle import slot_of, unpacked

_GROUPS, _SLOTS, _TRUST, _DOUBT = map(tl.constexpr, (GROUPS, SLOTS, TRUST, DOUBT))


@triton.jit
def _children(
    memory: Memory, row: tl.tensor, previous: tl.tensor, token: tl.tensor, proposed: tl.tensor, matched: tl.tensor
) -> tl.tuple:
    """The tokens that may follow, one of each group, and their chances. With none `matched`, none is `proposed`."""
    groups, matched = tl.arange(0, _GROUPS), matched.to(tl.float32)
    looked_up = matched * matched / (matched * matched + _DOUBT[0] * matched + _DOUBT[1])
    chances = tl.where(groups == proposed % _GROUPS, looked_up, 0.0)
    places, share = tl.zeros([_GROUPS], tl.int32) + (proposed // _GROUPS).to(tl.int32), 1 - looked_up
    for length in tl.static_range(2, -1, -1):
        slot, context = slot_of(tl.full([], length, tl.int32), previous, token)
        entry = row * (2 * _SLOTS + 1) + slot
        own, own_places = unpacked(tl.load(memory.likely + entry * _GROUPS + groups))
        weight = tl.where(tl.load(memory.contexts + entry) == context, share * _TRUST[length], 0.0)
        own, share = own * weight, share - weight
        is_same = own_places == places
        places = tl.where(own > chances, own_places, places)
        chances = tl.where(is_same, chances + own, tl.maximum(chances, own))
    return places.to(tl.int64) * _GROUPS + groups, chances


@triton.jit
def _at(by_node: tl.tensor, node: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, by_node.shape[0]) == node, by_node, 0))


@triton.jit
def _grow(
    memory: Memory,
    stride: tl.tensor,
    matches: tl.tensor,
    roots: tl.tensor,
    chains: tl.tensor,
    rooms: tl.tensor,
    trees: Trees,
    W: tl.constexpr,
    BRANCHES: tl.constexpr,
) -> None:
    row, nodes = tl.program_id(0).to(tl.int64), tl.arange(0, W)
    root, text = tl.load(roots + row).to(tl.int32), memory.text + row * stride
    room = tl.where(root > 0, tl.maximum(tl.minimum(tl.load(rooms + row), W), 1), 1).to(tl.int32)
    node = tl.minimum(tl.load(chains + row).to(tl.int32), room - 1)
    depths = tl.where(nodes <= node, nodes, 0)
    tokens = tl.load(text + root - 1 + depths, root + depths > 0, 0)
    previous = tl.load(text + root - 2 + depths, root + depths > 1, 0)
    parents, ancestors = tl.maximum(depths - 1, 0), (tl.full([W], 2, tl.int64) << depths.to(tl.int64)) - 1

    match = tl.load(matches + row)
    source, matched = match.to(tl.int32), (match >> 32).to(tl.int32)
    period, followed, tip = tl.maximum(root + node - source, 1), 0, node  # `tip` is the last node on the look-up's path
    token, before, reach = _at(tokens, node), _at(previous, node), tl.full([], 1.0, tl.float32)
    # Each candidate's chance to stand, then its token, then its parent.
    frontier, goes_on = tl.zeros([W, _GROUPS], tl.int64), node + 1 < room
    while goes_on:
        # What runs into the row's end goes round again, as the text itself would.
        proposed = tl.load(text + source + followed % period)
        own = tl.where((tip == node) & (matched > 0), matched + followed, 0)
        children, chances = _children(memory, row, before, token, proposed, own)
        keys = (chances * reach).to(tl.int32, bitcast=True).to(tl.int64) << 32 | children << 8 | node
        frontier = tl.where(nodes[:, None] == node, keys[None, :], frontier if BRANCHES else 0)
        best = tl.max(tl.max(frontier, 1))
        frontier, goes_on = tl.where(frontier == best, 0, frontier), best >> 32 > 0
        if goes_on:
            reach, token = (best >> 32).to(tl.int32).to(tl.float32, bitcast=True), best >> 8 & 0xFFFFFF
            parent, node = (best & 0xFF).to(tl.int32), node + 1
            before, is_new = _at(tokens, parent), nodes == node
            follows = (parent == tip) & (token == proposed)
            tip, followed = tl.where(follows, node, tip), followed + follows.to(tl.int32)
            tokens, previous = tl.where(is_new, token, tokens), tl.where(is_new, before, previous)
            parents, depths = tl.where(is_new, parent, parents), tl.where(is_new, _at(depths, parent) + 1, depths)
            own_bit = tl.full([], 1, tl.int64) << node.to(tl.int64)
            ancestors = tl.where(is_new, _at(ancestors, parent) | own_bit, ancestors)
            goes_on = node + 1 < room

    tl.store(trees.tokens + row * W + nodes, tokens)
    tl.store(trees.previous + row * W + nodes, previous)
    tl.store(trees.parents + row * W + nodes, parents)
    tl.store(trees.depths + row * W + nodes, depths)
    tl.store(trees.ancestors + row * W + nodes, ancestors)
    tl.store(trees.sizes + row, node + 1)
    tl.store(trees.lengths + row, tl.where(root > 0, root + node, 0))


def grow(
    memory: Memory, matches: Tensor, roots: Tensor, chains: Tensor, rooms: Tensor, width: int, branches: bool
) -> Trees:
    by_node = [roots.new_empty(len(roots), width, dtype=torch.int64) for _ in range(5)]
    by_row = [roots.new_empty(len(roots), dtype=torch.int32) for _ in range(2)]
    trees = Trees(*by_node, *by_row)
    _grow[(len(roots),)](
        memory, memory.text.stride(0), matches, roots, chains, rooms, trees, W=width, BRANCHES=branches,
        num_warps=1 if width <= 16 else 4,
    )  # fmt: skip
    return trees
