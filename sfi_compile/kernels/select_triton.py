"""From scores to a slow head's new selection. Programs of other heads exit at once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels.buffers import Evidence, Heads, Policy, Ranking, Rows
from sfi_compile.kernels.ranks_triton import load_candidates, load_span, positions_of
from sfi_compile.kernels.softmax_triton import load_tile

_TOP_K_BLOCK = 4096
_PACK_BLOCK = 64


@triton.jit
def _load_keys(source: tl.tensor, offsets: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Unsigned integers that sort as the scores do, from scores or from such keys. Padding is 0, and no score is."""
    # Buffers hold whole chunks, so the mask can be rounded up, which lets the loads be wide.
    loaded = tl.load(source + offsets, mask=offsets < tl.cdiv(count, 16) * 16, other=0)
    if loaded.dtype == tl.float32:
        bits = tl.where(loaded == 0.0, 0.0, loaded).to(tl.int32, bitcast=True)
        keys = tl.maximum((bits ^ ((bits >> 31) | -0x80000000)).to(tl.uint32, bitcast=True), 1)
    else:
        keys = loaded.to(tl.uint32, bitcast=True)
    return tl.where(offsets < count, keys, 0).to(tl.uint32)


@triton.jit
def _find_cut(source: tl.tensor, count: tl.tensor, selected: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """A key that parts the `selected` largest from the rest, two bits at a time, and how many ties overshoot it."""
    cut = tl.zeros([], tl.uint32)
    reaching = count
    shift = 30
    while (shift >= 0) & (reaching > selected):
        step = tl.cast(1 << shift, tl.uint32)
        one, two, three = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
        for start in range(0, count, BLOCK):
            keys = _load_keys(source, start + tl.arange(0, BLOCK), count)
            one += (keys >= cut + step).to(tl.int32)
            two += (keys >= cut + 2 * step).to(tl.int32)
            three += (keys >= cut + 3 * step).to(tl.int32)
        tallies = (tl.sum(one), tl.sum(two), tl.sum(three))
        for digit in tl.static_range(3):
            enough = tallies[digit] >= selected
            cut = tl.where(enough, cut + step, cut)
            reaching = tl.where(enough, tallies[digit], reaching)
        shift -= 2
    return cut, tl.maximum(reaching - selected, 0)


@triton.jit(do_not_specialize=["sink", "recent", "selected"])
def _top_k(
    scores: tl.tensor,
    scratch: tl.tensor,
    capacity: tl.tensor,
    chosen: tl.tensor,
    width: tl.tensor,
    spans: tl.tensor,
    slow: tl.tensor,
    sink: tl.tensor,
    recent: tl.tensor,
    selected: tl.tensor,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program a head. Searching all scores for the cut would take a dozen passes, so it makes a shortlist first."""
    index = tl.program_id(0).to(tl.int64)
    if (tl.load(slow + index) == 0) | (selected == 0):
        return
    _, count = load_candidates(spans, index // H, sink, recent)
    scores += index * capacity
    listed_keys = scratch + index * 2 * capacity
    listed_candidates = listed_keys + capacity
    lanes = tl.arange(0, BLOCK)

    # Whatever `selected` of the lanes' maxima reach, at least as many candidates reach too.
    maxima = tl.zeros([BLOCK], tl.uint32)
    for start in tl.range(0, count, BLOCK, loop_unroll_factor=4):
        maxima = tl.maximum(maxima, _load_keys(scores, start + lanes, count))
    tl.store(listed_keys + lanes, maxima.to(tl.int32, bitcast=True), mask=lanes < count)
    tl.debug_barrier()
    bound, _ = _find_cut(listed_keys, tl.minimum(count, BLOCK), selected, BLOCK)
    tl.debug_barrier()

    listed = 0
    for start in range(0, count, BLOCK):
        keys = _load_keys(scores, start + lanes, count)
        taken = (keys >= bound) & (keys != 0)
        slots = listed + tl.cumsum(taken.to(tl.int32), 0) - 1
        tl.store(listed_keys + slots, keys.to(tl.int32, bitcast=True), mask=taken)
        tl.store(listed_candidates + slots, start + lanes, mask=taken)
        listed += tl.sum(taken.to(tl.int32))
    tl.debug_barrier()

    cut, surplus = _find_cut(listed_keys, listed, selected, BLOCK)
    written = 0
    for start in range(0, listed, BLOCK):
        keys = _load_keys(listed_keys, start + lanes, listed)
        taken = (keys >= cut) & (keys != 0)
        if surplus > 0:  # the oldest ties are dropped
            tied = (keys == cut).to(tl.int32)
            taken &= (tied == 0) | (tl.cumsum(tied, 0) > surplus)
            surplus -= tl.sum(tied)
        slots = written + tl.cumsum(taken.to(tl.int32), 0) - 1
        tl.store(chosen + index * width + slots, tl.load(listed_candidates + start + lanes, mask=taken), mask=taken)
        written += tl.sum(taken.to(tl.int32))


@triton.jit(do_not_specialize=["sink", "recent", "selected"])
def _keep(
    logits: tl.tensor,
    capacity: tl.tensor,
    chosen: tl.tensor,
    width: tl.tensor,
    spans: tl.tensor,
    positions: tl.tensor,
    slow: tl.tensor,
    recent_start: tl.tensor,
    kept: tl.tensor,
    far: tl.tensor,
    sink: tl.tensor,
    recent: tl.tensor,
    selected: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program per query head computes its `far`. The first of each group also stores the selection."""
    index, member = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if tl.load(slow + index) == 0:
        return
    row = index // H
    first, count, has_holes = load_span(spans, row)
    sink_count, candidate_count = load_candidates(spans, row, sink, recent)
    start_rank = sink_count + candidate_count
    kept_count = sink_count + tl.minimum(candidate_count, selected)
    attended = kept_count + count - start_rank

    top, total, far_total = float("-inf"), 0.0, 0.0
    for start in range(0, attended, BLOCK):
        slots = start + tl.arange(0, BLOCK)
        is_kept = slots < kept_count
        is_selected = is_kept & (slots >= sink_count)
        picks = sink_count + tl.load(chosen + index * width + slots - sink_count, mask=is_selected, other=0)
        ranks = tl.where(is_selected, picks, tl.where(is_kept, slots, slots - kept_count + start_rank))
        where = positions_of(ranks, is_kept, first, has_holes, positions + row * capacity)
        tl.store(kept + index * width + slots, where, mask=is_kept & (member == 0))

        logit = tl.load(logits + (index * G + member) * capacity + ranks, mask=slots < attended, other=float("-inf"))
        new_top = tl.maximum(top, tl.max(logit))
        weights, shrink = tl.exp(logit - new_top), tl.exp(top - new_top)
        total = total * shrink + tl.sum(weights)
        far_total = far_total * shrink + tl.sum(tl.where(is_selected, weights, 0.0))
        top = new_top
    tl.store(far + index * G + member, far_total / tl.maximum(total, 1.0))
    tl.store(recent_start + index, start_rank, mask=member == 0)


@triton.jit(do_not_specialize=["kept_limit"])
def _pack(
    keys: tl.tensor,
    key_strides: tl.tuple,
    values: tl.tensor,
    value_strides: tl.tuple,
    packed_keys: tl.tensor,
    packed_values: tl.tensor,
    slow: tl.tensor,
    recent_start: tl.tensor,
    kept: tl.tensor,
    width: tl.tensor,
    kept_limit: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    if tl.load(slow + index) == 0:
        return
    row, head = index // H, index % H
    slots = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = slots < tl.minimum(tl.load(recent_start + index), kept_limit)
    where = tl.load(kept + index * width + slots, mask=live, other=0)
    k = load_tile(keys + row * key_strides[0] + head * key_strides[1], key_strides, where, live, D, BLOCK_D)
    v = load_tile(values + row * value_strides[0] + head * value_strides[1], value_strides, where, live, D, BLOCK_D)
    dims = tl.arange(0, BLOCK_D)[None, :]
    offsets = (index * width + slots[:, None]) * D + dims
    tl.store(packed_keys + offsets, k, mask=live[:, None] & (dims < D))
    tl.store(packed_values + offsets, v, mask=live[:, None] & (dims < D))


def top_k(rows: Rows, heads: Heads, ranking: Ranking, policy: Policy) -> None:
    _, head_count, capacity = ranking.scores.shape
    _top_k[(heads.slow.numel(),)](
        ranking.scores, ranking.terms.view(torch.int32), capacity, ranking.chosen, ranking.chosen.shape[-1],
        rows.spans, heads.slow, policy.sink, policy.recent, policy.selected,
        H=head_count, BLOCK=_TOP_K_BLOCK, num_warps=16,
    )  # fmt: skip


def keep(evidence: Evidence, rows: Rows, heads: Heads, ranking: Ranking, policy: Policy) -> None:
    _, head_count, group, capacity = evidence.logits.shape
    _keep[(heads.slow.numel(), group)](
        evidence.logits, capacity, ranking.chosen, ranking.chosen.shape[-1], rows.spans, rows.positions, heads.slow,
        heads.recent_start, heads.kept, heads.far, policy.sink, policy.recent, policy.selected,
        H=head_count, G=group, BLOCK=1024,
    )  # fmt: skip


def pack(keys: Tensor, values: Tensor, heads: Heads, policy: Policy) -> None:
    _, head_count, _, head_size = keys.shape
    width = heads.kept.shape[-1]
    _pack[(heads.slow.numel(), triton.cdiv(width, _PACK_BLOCK))](
        keys, keys.stride(), values, values.stride(), heads.packed_keys, heads.packed_values, heads.slow,
        heads.recent_start, heads.kept, width, policy.sink + policy.selected,
        H=head_count, D=head_size, BLOCK_D=triton.next_power_of_2(head_size), BLOCK=_PACK_BLOCK,
    )  # fmt: skip
