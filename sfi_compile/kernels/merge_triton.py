"""Shares a head's positions out among programs, and merges their partial results."""

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels.buffers import MASKED_BIAS, Heads, Partials
from sfi_compile.kernels.drift_triton import check_head
from sfi_compile.kernels.overlap_triton import await_inputs, overlap_arguments

# As timed on an H100.
_PROGRAMS = 512
_TILE_PER_WARP = 1024
_MASKED_BIAS = tl.constexpr(MASKED_BIAS)


@triton.jit
def count_parts(head_tiles: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Each head's share of `programs`. Rounding up can take one more program a head."""
    shares = tl.cdiv(head_tiles.to(tl.int64) * programs, tl.maximum(tl.sum(head_tiles), 1))
    return tl.minimum(shares.to(tl.int32), head_tiles)


@triton.jit
def _merge(
    output: tl.tensor,
    log_sums: tl.tensor,
    sink_logits: tl.tensor,
    sink_strides: tl.tuple,
    sink_logits_out: tl.tensor,
    slow: tl.tensor,
    slot_ranges: tl.tensor,
    part_outputs: tl.tensor,
    part_log_sums: tl.tensor,
    part_far: tl.tensor,
    far_before: tl.tensor,
    far_limit: tl.tensor,
    drift: tl.tuple,
    FAST: tl.constexpr,
    SLOW: tl.constexpr,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    E: tl.constexpr,
    BIAS_PER_HEAD: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program per query head and slice of its output.

    With `part_far` it is also the far guard. With `drift`, one more program a head keeps the drift guard's record.
    """
    await_inputs(OVERLAP)
    index, member = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if drift is not None:  # noqa: SIM102
        if member == G:
            if tl.program_id(2) == 0:
                check_head(index, drift, H, G, D)
            return
    first_slot, end_slot = tl.load(slot_ranges + 2 * index), tl.load(slot_ranges + 2 * index + 1)
    if FAST != SLOW:  # noqa: SIM102
        if (tl.load(slow + index) != 0) == FAST:
            return
    dims = tl.program_id(2) * BLOCK_E + tl.arange(0, BLOCK_E)
    top, total, far, weighted = float("-inf"), 0.0, 0.0, tl.zeros([BLOCK_E], tl.float32)
    if sink_logits is not None:
        source = sink_logits + index // H * sink_strides[0] + (index % H * G + member) * sink_strides[1]
        top, total = tl.load(source).to(tl.float32), 1.0
    if sink_logits_out is not None:
        tl.store(sink_logits_out + index * G + member, top, mask=tl.program_id(2) == 0)
    for start in range(first_slot, end_slot, BLOCK_SLOTS):
        slots = start + tl.arange(0, BLOCK_SLOTS)
        entries, live = slots * G + member, slots < end_slot
        sizes = tl.load(part_log_sums + entries, mask=live, other=float("-inf"))
        parts = tl.load(part_outputs + entries[:, None] * E + dims[None, :], live[:, None] & (dims < E)[None, :], 0.0)
        new_top = tl.maximum(top, tl.max(sizes))
        base = tl.where(new_top == float("-inf"), 0.0, new_top)
        weights, shrink = tl.exp(sizes - base), tl.exp(top - base)
        top, total = new_top, total * shrink + tl.sum(weights)
        weighted = weighted * shrink + tl.sum(weights[:, None] * parts, 0)
        if part_far is not None:
            far = far * shrink + tl.sum(weights * tl.load(part_far + entries, mask=live, other=0.0))
    total = tl.maximum(total, 1.0)
    if BIAS_PER_HEAD:
        weighted, far = tl.where(top <= _MASKED_BIAS, 0.0, weighted), tl.where(top <= _MASKED_BIAS, 0.0, far)
    tl.store(output + (index * G + member) * E + dims, weighted / total, mask=dims < E)
    if log_sums is not None:
        tl.store(log_sums + index * G + member, top + tl.log(total), mask=tl.program_id(2) == 0)
    if part_far is not None:
        tl.store(slow + index, 1, mask=tl.abs(far / total - tl.load(far_before + index * G + member)) > far_limit)


def merge(
    output: Tensor,
    partials: Partials,
    resident: int,
    *,
    log_sums: Tensor | None = None,
    sinks: Tensor | None = None,
    sinks_out: Tensor | None = None,
    heads: Heads | None = None,
    far_limit: float | None = None,
    drift: tuple | None = None,
    head_size: int = 0,
    fast: bool = True,
    slow: bool = True,
    bias_per_head: bool = False,
) -> None:
    """`resident` is how many programs made the parts at once. The keywords are for a step's guards and sinks."""
    rows, row_heads, _ = partials.slot_ranges.shape
    _, group, value_size = partials.outputs.shape
    # The fewer the heads, the more parts each has, and the more programs share its merge.
    slices = triton.next_power_of_2(max(1, min(resident * 4 // 3, _PROGRAMS) // (rows * row_heads * group)))
    block_e = max(16, triton.next_power_of_2(value_size) // slices)
    warps = 1 if slices == 1 and drift is None else 4
    _merge[(rows * row_heads, group + (drift is not None), triton.cdiv(value_size, block_e))](
        output, log_sums, sinks, (0, 0) if sinks is None else sinks.stride(), sinks_out, heads and heads.slow,
        partials.slot_ranges, partials.outputs, partials.log_sums, None if slow else partials.far,
        heads and heads.far, far_limit, drift, FAST=fast, SLOW=slow, H=row_heads, G=group, D=head_size, E=value_size,
        BIAS_PER_HEAD=bias_per_head, BLOCK_E=block_e, BLOCK_SLOTS=max(1, _TILE_PER_WARP * warps // block_e),
        num_warps=warps, **overlap_arguments(output.device),
    )  # fmt: skip
