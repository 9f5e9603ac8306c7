"""From the chosen candidates to a slow head's new selection. Programs of other heads exit at once."""

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels.buffers import Evidence, Heads, Policy, Ranking, Rows
from sfi_compile.kernels.ranks_triton import load_candidates, load_span, positions_of
from sfi_compile.kernels.softmax_triton import load_tile

_PACK_BLOCK = 64


@triton.jit(do_not_specialize=["sink", "recent", "selected"])
def _keep(
    logits: tl.tensor,
    sink_logits: tl.tensor,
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
    """A head's first program stores the selection. With `far`, there is one per query head, which computes its."""
    index, member = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if tl.load(slow + index) == 0:
        return
    row = index // H
    first, count, has_holes = load_span(spans, row)
    sink_count, candidate_count = load_candidates(spans, row, sink, recent)
    start_rank = sink_count + candidate_count
    kept_count = sink_count + tl.minimum(candidate_count, selected)
    attended = kept_count if far is None else kept_count + count - start_rank

    top, total, far_total = float("-inf"), 1.0, 0.0
    if far is not None:
        top = tl.load(sink_logits + index * G + member)
    for start in range(0, attended, BLOCK):
        slots = start + tl.arange(0, BLOCK)
        is_kept = slots < kept_count
        is_selected = is_kept & (slots >= sink_count)
        picks = sink_count + tl.load(chosen + index * width + slots - sink_count, mask=is_selected, other=0)
        ranks = tl.where(is_selected, picks, tl.where(is_kept, slots, slots - kept_count + start_rank))
        where = positions_of(ranks, is_kept, first, has_holes, positions + row * capacity)
        tl.store(kept + index * width + slots, where, mask=is_kept & (member == 0))
        if far is not None:
            logit = tl.load(logits + (index * G + member) * capacity + ranks, slots < attended, float("-inf"))
            new_top = tl.maximum(top, tl.max(logit))
            weights, shrink = tl.exp(logit - new_top), tl.exp(top - new_top)
            total = total * shrink + tl.sum(weights)
            far_total = far_total * shrink + tl.sum(tl.where(is_selected, weights, 0.0))
            top = new_top
    if far is not None:
        tl.store(far + index * G + member, far_total / tl.maximum(total, 1.0))
    tl.store(recent_start + index, start_rank, mask=member == 0)


@triton.jit
def _copy_tile(
    head_base: tl.tensor,
    strides: tl.tuple,
    where: tl.tensor,
    live: tl.tensor,
    packed: tl.tensor,
    targets: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    BLOCK_SIZE: tl.constexpr = triton.next_power_of_2(SIZE)
    tile, dims = load_tile(head_base, strides, where, live, SIZE, BLOCK_SIZE), tl.arange(0, BLOCK_SIZE)[None, :]
    tl.store(packed + targets[:, None] * SIZE + dims, tile, mask=live[:, None] & (dims < SIZE))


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
    E: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    if tl.load(slow + index) == 0:
        return
    row, head = index // H, index % H
    slots = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = slots < tl.minimum(tl.load(recent_start + index), kept_limit)
    where = tl.load(kept + index * width + slots, mask=live, other=0)
    targets = index * width + slots
    _copy_tile(keys + row * key_strides[0] + head * key_strides[1], key_strides, where, live, packed_keys, targets, D)
    head_values = values + row * value_strides[0] + head * value_strides[1]
    _copy_tile(head_values, value_strides, where, live, packed_values, targets, E)


def keep(evidence: Evidence, rows: Rows, heads: Heads, ranking: Ranking, policy: Policy) -> None:
    _, head_count, group, capacity = evidence.logits.shape
    far = None if policy.far_limit is None else heads.far
    _keep[(heads.slow.numel(), 1 if far is None else group)](
        evidence.logits, evidence.sink_logits, capacity, ranking.chosen, ranking.chosen.shape[-1], rows.spans,
        rows.positions, heads.slow, heads.recent_start, heads.kept, far, policy.sink, policy.recent, policy.selected,
        H=head_count, G=group, BLOCK=1024,
    )  # fmt: skip


def pack(keys: Tensor, values: Tensor, heads: Heads, policy: Policy) -> None:
    _, head_count, _, head_size = keys.shape
    width = heads.kept.shape[-1]
    _pack[(heads.slow.numel(), triton.cdiv(width, _PACK_BLOCK))](
        keys, keys.stride(), values, values.stride(), heads.packed_keys, heads.packed_values, heads.slow,
        heads.recent_start, heads.kept, width, policy.sink + policy.selected,
        H=head_count, D=head_size, E=values.shape[3], BLOCK=_PACK_BLOCK,
    )  # fmt: skip
