"""Shares a step's heads out among a fixed number of programs, and merges their partial results.

Each head gets programs in proportion to its tiles, so the GPU is full whichever heads are slow.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels import absent
from sfi_compile.kernels.attention import Attention, output_of
from sfi_compile.kernels.masks import MASKED_BIAS
from sfi_compile.kernels.overlap import await_inputs, overlap_arguments
from sfi_compile.kernels.step import Batch, Evidence, Heads, Step

# As timed on an H100.
_PROGRAMS = 512
_TILE_PER_WARP = 1024
_MASKED_BIAS = tl.constexpr(MASKED_BIAS)


class Parts(NamedTuple):
    """Attention over parts of a head's positions. A part has a line for each token and query head."""

    outputs: Tensor  # [parts, W * G, E]
    log_sums: Tensor  # [parts, W * G]
    far: Tensor | None  # [parts, G], in the pass that the far guard judges by
    ranges: Tensor  # [B * H, 2]: a head's first part, and one past its last


class Share(NamedTuple):
    """What one program does."""

    index: tl.tensor  # of its head, among all rows' heads
    is_mine: tl.tensor  # for `pick`
    first_tile: tl.tensor
    end_tile: tl.tensor
    first_part: tl.tensor  # of its head
    end_part: tl.tensor
    all_parts: tl.tensor  # programs from this number on have nothing to do


def resident_programs(device: torch.device, per_multiprocessor: int) -> int:
    count = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4
    return per_multiprocessor * count


def programs_for(head_count: int, resident: int) -> int:
    """`resident` can run at once. A second wave pays only where rounding up could take most of the first."""
    return resident if 2 * head_count <= resident else resident + head_count


def allocate_parts(attention: Attention, programs: int, far: bool = False) -> Parts:
    """One for each program."""
    query, head_count = attention.query, len(attention.query) * attention.view.keys.shape[1]
    size = programs, query.shape[2] * attention.group
    log_sums = query.new_empty(size, dtype=torch.float32)
    outputs = log_sums.new_empty(*size, attention.view.values.shape[3])
    ranges = query.new_empty(head_count, 2, dtype=torch.int32)
    return Parts(outputs, log_sums, torch.empty_like(log_sums) if far else None, ranges)


@triton.jit
def pick(by_head: tl.tensor, is_mine: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(is_mine, by_head, 0))


@triton.jit
def share_out(head_tiles: tl.tensor, program: tl.tensor, spare_programs: tl.tensor) -> Share:
    """`spare_programs` is all but one a head, which rounding up can take."""
    shares = tl.cdiv(head_tiles.to(tl.int64) * spare_programs, tl.maximum(tl.sum(head_tiles), 1))
    head_parts = tl.minimum(shares.to(tl.int32), head_tiles)
    ends = tl.cumsum(head_parts, 0)
    index, first_part = tl.sum((ends <= program).to(tl.int32)), tl.max(tl.where(ends <= program, ends, 0))
    is_mine = tl.arange(0, head_tiles.shape[0]) == index
    tiles, parts = pick(head_tiles, is_mine).to(tl.int64), tl.maximum(pick(head_parts, is_mine), 1)
    first_tile, end_tile = tiles * (program - first_part) // parts, tiles * (program - first_part + 1) // parts
    span = first_tile.to(tl.int32), end_tile.to(tl.int32)
    return Share(index.to(tl.int64), is_mine, span[0], span[1], first_part, first_part + parts, tl.sum(head_parts))


@triton.jit
def store_part(
    parts: Parts, share: Share, lines: tl.tensor, live: tl.tensor, softmax: tl.tuple, E: tl.constexpr
) -> None:
    top, total, weighted = softmax
    # The largest weight is 1, so only an empty part has a smaller total.
    total, dims = tl.maximum(total, 1.0), tl.arange(0, weighted.shape[1])[None, :]
    tl.store(parts.log_sums + lines, top + tl.log(total), live)
    tl.store(parts.outputs + lines[:, None] * E + dims, weighted / total[:, None], live[:, None] & (dims < E))
    tl.store(parts.ranges + 2 * share.index, share.first_part, share.first_tile == 0)
    tl.store(parts.ranges + 2 * share.index + 1, share.end_part, share.first_tile == 0)


@triton.jit
def _merge(
    parts: Parts,
    batch: Batch,
    heads: Heads,
    evidence: Evidence,
    output: tl.tensor,
    sinks: tl.tensor,
    sink_strides: tl.tuple,
    slow: tl.tensor,
    far_limit: tl.tensor,
    ONLY: tl.constexpr,
    H: tl.constexpr,
    G: tl.constexpr,
    E: tl.constexpr,
    BIAS_PER_HEAD: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program for each head, line and slice of its output. With `parts.far` it is also the far guard."""
    await_inputs(OVERLAP)
    index, line, lines = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    row, query_head = index // H, index % H * G + line % G
    first_part, end_part = tl.load(parts.ranges + 2 * index), tl.load(parts.ranges + 2 * index + 1)
    if ONLY is not None:  # noqa: SIM102
        if tl.load(slow + index) != ONLY:
            return
    dims, is_first = tl.program_id(2) * BLOCK_E + tl.arange(0, BLOCK_E), tl.program_id(2) == 0
    top, total, far, weighted = float("-inf"), 0.0, 0.0, tl.zeros([BLOCK_E], tl.float32)
    if sinks is not None:
        top, total = tl.load(sinks + row * sink_strides[0] + query_head * sink_strides[1]).to(tl.float32), 1.0
    if evidence.sink_logits is not None:
        tl.store(evidence.sink_logits + index * G + line, top, is_first)
    for start in range(first_part, end_part, BLOCK_PARTS):
        numbers = start + tl.arange(0, BLOCK_PARTS)
        entries, live = numbers * lines + line, numbers < end_part
        sizes = tl.load(parts.log_sums + entries, live, float("-inf"))
        outputs = tl.load(
            parts.outputs + entries[:, None] * E + dims[None, :], live[:, None] & (dims < E)[None, :], 0.0
        )
        new_top = tl.maximum(top, tl.max(sizes))
        base = tl.where(new_top == float("-inf"), 0.0, new_top)
        weights, shrink = tl.exp(sizes - base), tl.exp(top - base)
        top, total = new_top, total * shrink + tl.sum(weights)
        weighted = weighted * shrink + tl.sum(weights[:, None] * outputs, 0)
        if parts.far is not None:
            far = far * shrink + tl.sum(weights * tl.load(parts.far + entries, live, 0.0))
    total = tl.maximum(total, 1.0)
    if BIAS_PER_HEAD:
        weighted, far = tl.where(top <= _MASKED_BIAS, 0.0, weighted), tl.where(top <= _MASKED_BIAS, 0.0, far)
    tl.store(output + ((row * lines + line // G * G) * H + query_head) * E + dims, weighted / total, dims < E)
    if evidence.log_sums is not None:
        tl.store(evidence.log_sums + index * G + line, top + tl.log(total), is_first)
    if parts.far is not None:
        own = tl.load(batch.slots + row) * H + index % H
        has_selected = tl.load(heads.recent_start + own, tl.load(batch.lengths + row) > 0, 0) > 0
        before = tl.load(heads.far + own * G + line, has_selected, 0.0)
        tl.store(slow + index, 1, has_selected & (tl.abs(far / total - before) > far_limit))


def merge(
    attention: Attention,
    step: Step,
    parts: Parts,
    evidence: Evidence | None = None,
    only: int | None = None,
    output: Tensor | None = None,
) -> Tensor:
    """With `only`, of the heads whose slow flag is that."""
    (programs, lines, value_size), sinks, head_count = parts.outputs.shape, attention.sink_logits, len(parts.ranges)
    output = output_of(attention) if output is None else output
    # The fewer the heads, the more parts each has, and the more programs share its merge.
    slices = triton.next_power_of_2(max(1, min(programs * 4 // 3, _PROGRAMS) // (head_count * lines)))
    block_e, warps = max(16, triton.next_power_of_2(value_size) // slices), 1 if slices == 1 else 4
    _merge[(head_count, lines, triton.cdiv(value_size, block_e))](
        parts, step.batch, step.heads, evidence or absent(Evidence), output=output, slow=step.slow,
        far_limit=step.policy.far_limit, sinks=sinks, sink_strides=(0, 0) if sinks is None else sinks.stride(),
        ONLY=only, H=step.slow.shape[1], G=attention.group, E=value_size,
        BIAS_PER_HEAD=attention.bias is not None and attention.bias.shape[1] > 1,
        BLOCK_E=block_e, BLOCK_PARTS=max(1, _TILE_PER_WARP * warps // block_e), num_warps=warps,
        **overlap_arguments(output.device),
    )  # fmt: skip
    return output
