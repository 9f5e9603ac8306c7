"""A mixture of experts for a few tokens, in two launches that read each chosen expert's weights where they are."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels.common.overlap import (
    Upcoming,
    await_inputs,
    overlap_arguments,
    prefetch,
    release_next,
    upcoming_of,
)
from sfi_compile.kernels.linear.project import added, load_squares, outputs_for, store_for_norm

_USES = tl.constexpr(8)  # the fewest columns of a product
# As timed on an H100. Columns and inputs a tile, warps and stages; for the second launch, a tile's elements.
_WIDENING = (16, 128, 1, 4)
_NARROWING = (16, 16384, 4, 4)
_PREFETCHED = 2**15  # cache lines of the second launch's weights, which the first asks for as it ends


class _Choice(NamedTuple):
    """Each token's experts: given, or to be chosen from the router's `logits`."""

    logits: Tensor | None  # [T, experts]
    chosen: Tensor  # [T, K]
    shares: Tensor | None  # [T, K]
    EXPERTS: tl.constexpr
    K: tl.constexpr
    NORMALISES: tl.constexpr


@triton.jit
def _route(choice: _Choice, token: tl.tensor, slot: tl.tensor, BLOCK_EXPERTS: tl.constexpr) -> tl.tuple:
    """The token's expert of that rank, and its share. Each program does this, which costs less than a launch."""
    experts = tl.arange(0, BLOCK_EXPERTS)
    logits = tl.load(choice.logits + token * choice.EXPERTS + experts, experts < choice.EXPERTS, float("-inf"))
    # A 16-bit logit and its place make one key, which sorts as the logit does. Of equal ones, the first wins.
    bits = logits.to(tl.int16, bitcast=True).to(tl.int32)
    keys = (bits ^ (bits >> 15 & 0x7FFF)) << 16 | 0xFFFF - experts
    keys = tl.where(experts < choice.EXPERTS, keys, -(2**31))
    last = tl.max(keys)
    own = last
    for rank in tl.static_range(1, choice.K):
        last = tl.max(tl.where(keys < last, keys, -(2**31)))
        own = tl.where(rank == slot, last, own)
    weights = tl.exp(logits.to(tl.float32) - tl.max(logits.to(tl.float32)))
    total = tl.sum(tl.where(keys >= last, weights, 0.0) if choice.NORMALISES else weights)
    return 0xFFFF - (own & 0xFFFF), tl.sum(tl.where(keys == own, weights, 0.0)) / total


@triton.jit
def _widen_by_experts(
    hidden: tl.tensor,
    gate_up: tl.tensor,
    choice: _Choice,
    inner: tl.tensor,
    squares: tl.tensor,
    epsilon: tl.tensor,
    upcoming: Upcoming,
    SIZE: tl.constexpr,
    INNER: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_SQUARES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program gates `BLOCK_N` columns for one token and expert. Neighbours with that expert find it in L2."""
    await_inputs(OVERLAP)
    pair, token, uses = tl.program_id(0), tl.program_id(0) // choice.K, tl.arange(0, _USES)
    if choice.logits is None:
        expert, share = tl.load(choice.chosen + pair), tl.load(choice.shares + pair).to(tl.float32)
    else:
        expert, share = _route(choice, token, pair % choice.K, BLOCK_EXPERTS)
        tl.store(choice.chosen + pair, expert, tl.program_id(1) == 0)
    if squares is not None:
        sums = load_squares(squares, token + uses, token + 1, SIZE, BLOCK_SQUARES)

    columns, inputs = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[:, None], tl.arange(0, BLOCK_K)
    gates = gate_up + expert.to(tl.int64) * (2 * INNER * SIZE) + columns * SIZE + inputs[None, :]
    gate = tl.zeros([BLOCK_N, _USES], tl.float32)
    up = gate
    for start in range(0, SIZE, BLOCK_K):
        is_input, sources = start + inputs < SIZE, hidden + (token + uses[None, :]) * SIZE + start + inputs[:, None]
        own = tl.load(sources, is_input[:, None] & (uses == 0)[None, :], 0.0)
        live = is_input[None, :] & (columns < INNER)
        gate = added(gate, gates + start, live, own, False)
        up = added(up, gates + start + INNER * SIZE, live, own, False)
    release_next(OVERLAP)
    if upcoming.weight is not None:
        weight = upcoming.weight + expert.to(tl.int64) * (SIZE * INNER)
        prefetch(Upcoming(weight, SIZE, INNER, upcoming.lines, upcoming.LINE), tl.num_programs(1), tl.program_id(1))

    if squares is not None:
        shrink = tl.rsqrt(tl.sum(sums, 1) / SIZE + epsilon)[None, :]
        gate, up = gate * shrink, up * shrink
    targets = inner + (pair + uses[None, :]) * INNER + columns
    tl.store(targets, gate * tl.sigmoid(gate) * up * share, (columns < INNER) & (uses == 0)[None, :])


@triton.jit
def _narrow_by_experts(
    inner: tl.tensor,
    down: tl.tensor,
    chosen: tl.tensor,
    outputs: tl.tuple,
    residual: tl.tensor,
    norm_weight: tl.tensor,
    upcoming: Upcoming,
    SIZE: tl.constexpr,
    INNER: tl.constexpr,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program sums `BLOCK_N` columns over a token's experts. Each expert has lines of its own in one product."""
    await_inputs(OVERLAP)
    token, block = tl.program_id(0), tl.program_id(1)
    lines, uses = tl.arange(0, SLOTS * BLOCK_N)[:, None], tl.arange(0, SLOTS if SLOTS > _USES else _USES)[None, :]
    slots, own_columns, inputs = lines // BLOCK_N, block * BLOCK_N + lines % BLOCK_N, tl.arange(0, BLOCK_K)
    experts = tl.load(chosen + token * K + slots, slots < K, 0).to(tl.int64)
    columns, rows = (block * BLOCK_N + tl.arange(0, BLOCK_N))[:, None], token + tl.arange(0, 1)
    targets, inside = rows[None, :] * SIZE + columns, columns < SIZE
    if residual is not None:
        skipped, gain = tl.load(residual + targets, inside, 0.0), tl.load(norm_weight + columns, inside, 0.0)

    weights = down + (experts * SIZE + own_columns) * INNER + inputs[None, :]
    products = tl.zeros([SLOTS * BLOCK_N, uses.shape[1]], tl.float32)
    for start in range(0, INNER, BLOCK_K):
        is_input, sources = start + inputs < INNER, inner + (token * K + uses) * INNER + start + inputs[:, None]
        own, live = tl.load(sources, is_input[:, None] & (uses < K), 0.0), (slots < K) & (own_columns < SIZE)
        products = added(products, weights + start, live & is_input[None, :], own, False)
    release_next(OVERLAP)
    if upcoming.weight is not None:
        prefetch(upcoming, tl.num_programs(1), block)

    result = tl.sum(tl.reshape(tl.sum(tl.where(slots == uses, products, 0.0), 1), SLOTS, BLOCK_N), 0)[:, None]
    if residual is not None:
        result = store_for_norm(outputs, result, (skipped, gain), block, rows, token + 1, SIZE)
    tl.store(outputs[0] + targets, result, inside)


def experts(
    hidden: Tensor,
    gate_up: Tensor,
    down: Tensor,
    shares: Tensor,
    chosen: Tensor | None,
    top_k: int,
    normalises: bool = False,
    squares: Tensor | None = None,
    epsilon: float = 0,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    upcoming: Tensor | None = None,
) -> list[Tensor]:
    (count, size, inner_size), overlap = down.shape, overlap_arguments(hidden.device)
    tokens, constants = hidden.numel() // size, map(tl.constexpr, (count, top_k, normalises))
    if chosen is None:
        choice = _Choice(shares.contiguous(), hidden.new_empty(tokens, top_k, dtype=torch.int32), None, *constants)
    else:
        choice = _Choice(None, chosen.contiguous(), shares.contiguous(), *constants)
    squares, residual = (None if each is None else each.contiguous() for each in (squares, residual))
    inner, outputs = hidden.new_empty(tokens * top_k, inner_size), outputs_for(hidden, [size], residual is not None)

    block_n, block_k, warps, stages = _WIDENING
    if (ahead := upcoming_of(down[0])).weight is not None:
        ahead = ahead._replace(lines=min(ahead.lines, _PREFETCHED // (len(inner) * size)))
    _widen_by_experts[len(inner), triton.cdiv(inner_size, block_n)](
        hidden.contiguous(), gate_up, choice, inner, squares, float(epsilon), upcoming=ahead, SIZE=size,
        INNER=inner_size, BLOCK_N=block_n, BLOCK_K=block_k, BLOCK_EXPERTS=triton.next_power_of_2(count),
        BLOCK_SQUARES=1 if squares is None else triton.next_power_of_2(squares.shape[-1]),
        num_warps=warps, num_stages=stages, **overlap,
    )  # fmt: skip
    (block_n, elements, warps, stages), slots = _NARROWING, triton.next_power_of_2(top_k)
    block_k = max(min(elements // slots // block_n, 256), 16)
    _narrow_by_experts[tokens, triton.cdiv(size, block_n)](
        inner, down, choice.chosen, tuple(outputs), residual, norm_weight, upcoming_of(upcoming), SIZE=size,
        INNER=inner_size, K=top_k, SLOTS=slots, BLOCK_N=block_n, BLOCK_K=block_k,
        num_warps=warps, num_stages=stages, **overlap,
    )  # fmt: skip
    return outputs
