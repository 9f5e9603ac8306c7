"""Shares a step's heads out among a fixed number of programs, and merges their partial results.

Each head gets programs in proportion to its tiles, so the GPU is full whatever the rows read.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels.attention import Attention, Segments, output_of
from sfi_compile.kernels.common.overlap import await_inputs, overlap_arguments
from sfi_compile.kernels.masks import MASKED_BIAS

# As timed on an H100.
_PROGRAMS = 512
_TILE_PER_WARP = 1024
_MASKED_BIAS = tl.constexpr(MASKED_BIAS)


class Partials(NamedTuple):
    """Attention over splits of a head's positions. A split has a line for each token and query head."""

    outputs: Tensor  # [splits, W * G, E]
    log_sums: Tensor  # [splits, W * G]
    ranges: Tensor  # [B * H, 2]: a head's first split, and one past its last


class Share(NamedTuple):
    """What one program does."""

    index: tl.tensor  # of its head, among all rows' heads
    is_mine: tl.tensor  # for `pick`
    first_tile: tl.tensor
    end_tile: tl.tensor
    first_split: tl.tensor  # of its head
    end_split: tl.tensor
    all_splits: tl.tensor  # programs from this number on have nothing to do


def resident_programs(device: torch.device, per_multiprocessor: int) -> int:
    count = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4
    return per_multiprocessor * count


def programs_for(head_count: int, resident: int) -> int:
    """The grid's size, if `resident` programs can run at once.

    A second wave pays only where rounding up could take most of the first.
    """
    return resident if 2 * head_count <= resident else resident + head_count


def allocate_partials(attention: Attention, programs: int, value_size: int | None = None) -> Partials:
    query, head_count = attention.query, len(attention.query) * attention.view.keys.shape[1]
    size = programs, query.shape[2] * attention.group
    log_sums = query.new_empty(size, dtype=torch.float32)
    outputs = log_sums.new_empty(*size, value_size or attention.view.values.shape[3])
    ranges = query.new_empty(head_count, 2, dtype=torch.int32)
    return Partials(outputs, log_sums, ranges)


@triton.jit
def pick(by_head: tl.tensor, is_mine: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(is_mine, by_head, 0))


@triton.jit
def share_out(head_tiles: tl.tensor, program: tl.tensor, spare_programs: tl.tensor) -> Share:
    """This program's share. `spare_programs` is all but one a head, which rounding up can take."""
    shares = tl.cdiv(head_tiles.to(tl.int64) * spare_programs, tl.maximum(tl.sum(head_tiles), 1))
    head_splits = tl.minimum(shares.to(tl.int32), head_tiles)
    ends = tl.cumsum(head_splits, 0)
    index, first_split = tl.sum((ends <= program).to(tl.int32)), tl.max(tl.where(ends <= program, ends, 0))
    is_mine = tl.arange(0, head_tiles.shape[0]) == index
    tiles, splits = pick(head_tiles, is_mine).to(tl.int64), tl.maximum(pick(head_splits, is_mine), 1)
    first_tile, end_tile = tiles * (program - first_split) // splits, tiles * (program - first_split + 1) // splits
    span = first_tile.to(tl.int32), end_tile.to(tl.int32)
    return Share(index.to(tl.int64), is_mine, span[0], span[1], first_split, first_split + splits, tl.sum(head_splits))


@triton.jit
def store_partial(
    partials: Partials, share: Share, lines: tl.tensor, live: tl.tensor, softmax: tl.tuple, E: tl.constexpr
) -> None:
    top, total, weighted = softmax
    # The largest weight is 1, so only an empty split has a smaller total.
    total, dims = tl.maximum(total, 1.0), tl.arange(0, weighted.shape[1])[None, :]
    tl.store(partials.log_sums + lines, top + tl.log(total), live)
    tl.store(partials.outputs + lines[:, None] * E + dims, weighted / total[:, None], live[:, None] & (dims < E))
    tl.store(partials.ranges + 2 * share.index, share.first_split, share.first_tile == 0)
    tl.store(partials.ranges + 2 * share.index + 1, share.end_split, share.first_tile == 0)


@triton.jit
def merged(softmax: tl.tuple, log_sums: tl.tensor, outputs: tl.tensor) -> tl.tuple:
    """One line's running softmax, after more results [N, E]."""
    top, total, weighted = softmax
    new_top = tl.maximum(top, tl.max(log_sums))
    base = tl.where(new_top == float("-inf"), 0.0, new_top)
    weights, shrink = tl.exp(log_sums - base), tl.exp(top - base)
    return new_top, total * shrink + tl.sum(weights), weighted * shrink + tl.sum(weights[:, None] * outputs, 0)


@triton.jit
def merge_splits(
    softmax: tl.tuple,
    partials: Partials,
    index: tl.tensor,
    line: tl.tensor,
    lines: tl.tensor,
    dims: tl.tensor,
    E: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> tl.tuple:
    """That line's running softmax, after all splits of the head that has that `index`."""
    first_split, end_split = tl.load(partials.ranges + 2 * index), tl.load(partials.ranges + 2 * index + 1)
    for start in range(first_split, end_split, BLOCK_SPLITS):
        numbers = start + tl.arange(0, BLOCK_SPLITS)
        entries, live = numbers * lines + line, numbers < end_split
        log_sums = tl.load(partials.log_sums + entries, live, float("-inf"))
        outputs = tl.load(
            partials.outputs + entries[:, None] * E + dims[None, :], live[:, None] & (dims < E)[None, :], 0.0
        )
        softmax = merged(softmax, log_sums, outputs)
    return softmax


@triton.jit
def _merge(
    partials: Partials,
    output: tl.tensor,
    sinks: tl.tensor,
    sink_strides: tl.tuple,
    seats: tl.tensor,
    R: tl.constexpr,
    H: tl.constexpr,
    G: tl.constexpr,
    E: tl.constexpr,
    BIAS_PER_HEAD: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program for each head, line and slice of its output."""
    await_inputs(OVERLAP)
    index, line, lines = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    row, query_head = index // H, index % H * G + line % G
    dims = tl.program_id(2) * BLOCK_E + tl.arange(0, BLOCK_E)
    top, total = tl.full([], float("-inf"), tl.float32), tl.zeros([], tl.float32)
    if sinks is not None:
        top, total = tl.load(sinks + row * sink_strides[0] + query_head * sink_strides[1]).to(tl.float32), total + 1
    softmax = top, total, tl.zeros([BLOCK_E], tl.float32)
    if seats is not None:
        seat = tl.load(seats + row)
        if seat >= 0:
            prefix, own = seat // R * H + index % H, seat % R * G + line
            softmax = merge_splits(softmax, partials, prefix, own, R * lines, dims, E, BLOCK_SPLITS)
    top, total, weighted = merge_splits(softmax, partials, index, line, R * lines, dims, E, BLOCK_SPLITS)
    total = tl.maximum(total, 1.0)
    if BIAS_PER_HEAD:
        weighted = tl.where(top <= _MASKED_BIAS, 0.0, weighted)
    tl.store(output + ((row * lines + line // G * G) * H + query_head) * E + dims, weighted / total, dims < E)


def merge(attention: Attention, partials: Partials, segments: Segments | None = None) -> Tensor:
    """The result. With `segments`, a split has lines for R rows, and a row's result also takes those of its prefix."""
    programs, _, value_size = partials.outputs.shape
    head_count, lines = len(attention.query) * attention.view.keys.shape[1], attention.lines
    output, sinks = output_of(attention), attention.sink_logits
    # The fewer the heads, the more splits each has, and the more programs share its merge.
    slices = triton.next_power_of_2(max(1, min(programs * 4 // 3, _PROGRAMS) // (head_count * lines)))
    block_e, warps = max(16, triton.next_power_of_2(value_size) // slices), 1 if slices == 1 else 4
    _merge[(head_count, lines, triton.cdiv(value_size, block_e))](
        partials, output, sinks, sink_strides=(0, 0) if sinks is None else sinks.stride(),
        seats=segments and segments.seats, R=segments.rows.shape[1] if segments else 1,
        H=attention.view.keys.shape[1], G=attention.group, E=value_size,
        BIAS_PER_HEAD=attention.bias is not None and attention.bias.shape[1] > 1,
        BLOCK_E=block_e, BLOCK_SPLITS=max(1, _TILE_PER_WARP * warps // block_e), num_warps=warps,
        **overlap_arguments(output.device),
    )  # fmt: skip
    return output
