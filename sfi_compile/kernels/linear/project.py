"""One launch, which reads each weight where it is."""

from collections.abc import Sequence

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
from sfi_compile.kernels.common.ptx import has_ptx, widened
from sfi_compile.kernels.linear import SQUARED_COLUMNS

_SQUARED = tl.constexpr(SQUARED_COLUMNS)
# Columns and inputs a tile, the slices of those inputs, warps and stages. By a weight's bytes and the rows, as timed
# on an H100: for a gated pair, for a layer that widens, and for any other. Narrow tiles fill the GPU with the last,
# until re-reading the rows costs more.
_LEAST_ROWS, _MOST_ROWS = 8, 64
_TILINGS = {
    (2, 8): ((16, 128, 1, 1, 4), (64, 128, 1, 4, 4), (16, 512, 1, 2, 4)),
    (2, 16): ((32, 128, 1, 2, 4), (64, 128, 1, 4, 6), (16, 512, 1, 2, 4)),
    (2, 32): ((32, 128, 1, 2, 4), (64, 128, 1, 4, 6), (64, 128, 1, 4, 8)),
    (2, 64): ((64, 64, 1, 4, 4), (64, 128, 1, 4, 6), (64, 128, 1, 4, 6)),
    (2, 128): ((64, 128, 1, 4, 3), (64, 128, 1, 4, 6), (64, 128, 1, 4, 6)),
    (1, 8): ((16, 256, 2, 2, 3), (16, 512, 2, 2, 4), (16, 512, 2, 2, 6)),
    (1, 16): ((16, 128, 1, 1, 4), (32, 256, 1, 2, 4), (16, 512, 1, 2, 4)),
    **dict.fromkeys([(1, 32), (1, 64), (1, 128)], ((64, 128, 1, 4, 4), (64, 128, 1, 4, 6), (64, 128, 1, 4, 6))),
}
# In place of the last, for up to so many columns: those of a router, or one program a multiprocessor.
_FOR_FEW_COLUMNS = {
    (2, 8): (256, (16, 1024, 4, 4, 3)),
    (2, 32): (2048, (16, 512, 1, 4, 4)),
    (2, 64): (2048, (16, 256, 1, 4, 4)),
}


@triton.jit
def added(sums: tl.tensor, sources: tl.tensor, live: tl.tensor, inputs: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    return tl.dot(widened(tl.load(sources, live, 0.0, eviction_policy="evict_first"), inputs.dtype, PTX), inputs, sums)


@triton.jit
def _summed(products: tl.tensor, SLICES: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """The sum over the slices, of each one's weights with its own inputs."""
    is_own = tl.arange(0, SLICES * COLUMNS)[:, None] // COLUMNS == tl.arange(0, SLICES * ROWS)[None, :] // ROWS
    by_slice = tl.sum(tl.reshape(tl.where(is_own, products, 0.0), SLICES * COLUMNS, SLICES, ROWS), 1)
    return tl.sum(tl.reshape(by_slice, SLICES, COLUMNS, ROWS), 0)


@triton.jit
def load_squares(
    squares: tl.tensor, rows: tl.tensor, row_count: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    parts, part_count = tl.arange(0, BLOCK)[None, :], size // _SQUARED
    return tl.load(
        squares + rows[:, None] * part_count + parts, (rows[:, None] < row_count) & (parts < part_count), 0.0
    )


@triton.jit
def store_for_norm(
    outputs: tl.tuple,
    result: tl.tensor,
    terms: tl.tuple,
    block: tl.tensor,
    rows: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    """Adds the residual to a block [columns, rows], and stores what the next launch needs to finish the norm."""
    skipped, gain, is_row = terms[0], terms[1], rows[None, :] < row_count
    BLOCK_N: tl.constexpr = result.shape[0]
    result = (result + skipped.to(tl.float32)).to(skipped.dtype).to(tl.float32)
    columns = (block * BLOCK_N + tl.arange(0, BLOCK_N))[:, None]
    tl.store(outputs[1] + rows[None, :] * width + columns, result * gain.to(tl.float32), is_row & (columns < width))
    groups = (block * (BLOCK_N // _SQUARED) + tl.arange(0, BLOCK_N // _SQUARED))[:, None]
    squared = tl.sum(tl.reshape(result * result, [BLOCK_N // _SQUARED, _SQUARED, result.shape[1]]), 1)
    tl.store(outputs[2] + rows[None, :] * (width // _SQUARED) + groups, squared, is_row & (groups < width // _SQUARED))
    return result


@triton.jit(do_not_specialize=["row_count"])
def _project(
    hidden: tl.tensor,
    row_count: tl.tensor,
    weights: tl.tuple,
    scales: tl.tuple,
    biases: tl.tuple,
    outputs: tl.tuple,
    widths: tl.tuple,
    size: tl.tensor,
    squares: tl.tensor,
    epsilon: tl.tensor,
    residual: tl.tensor,
    norm_weight: tl.tensor,
    upcoming: Upcoming,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SLICES: tl.constexpr,
    BLOCK_SQUARES: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program computes `BLOCK_N` columns of one output, for `ROWS` rows. Neighbours find its weights in L2."""
    await_inputs(OVERLAP)
    block, weight, output, width = tl.program_id(1), weights[0], outputs[0], widths[0].to(tl.int32)
    bias = biases[0] if biases is not None else None
    scale = scales[0] if scales is not None else None
    for which in tl.static_range(1, len(widths)):
        if block >= tl.cdiv(width, BLOCK_N):
            block -= tl.cdiv(width, BLOCK_N)
            weight, output, width = weights[which], outputs[which], widths[which].to(tl.int32)
            if biases is not None:
                bias = biases[which]
            if scales is not None:
                scale = scales[which]
    columns, rows = (block * BLOCK_N + tl.arange(0, BLOCK_N))[:, None], tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    targets, inside = rows[None, :] * width + columns, (rows[None, :] < row_count) & (columns < width)

    # Loaded now, so that nothing waits for them after the loop.
    if squares is not None:
        sums = load_squares(squares, rows, row_count, size, BLOCK_SQUARES)
    if residual is not None:
        skipped, gain = tl.load(residual + targets, inside, 0.0), tl.load(norm_weight + columns, columns < width, 0.0)

    if scales is not None:
        unit = tl.load(scale + columns, columns < width, 0.0).to(tl.float32)
        second_unit = tl.load(scales[1] + columns, columns < width, 0.0).to(tl.float32) if GATED else unit

    # Each slice of a tile's inputs has lines of its own in one product, which keeps more warps busy.
    SLICE: tl.constexpr = BLOCK_K // SLICES
    lines, uses = tl.arange(0, SLICES * BLOCK_N)[:, None], tl.arange(0, SLICES * ROWS)[None, :]
    own_columns, own_rows = block * BLOCK_N + lines % BLOCK_N, tl.program_id(0) * ROWS + uses % ROWS
    across = lines // BLOCK_N * SLICE + tl.arange(0, SLICE)[None, :]
    down = uses // ROWS * SLICE + tl.arange(0, SLICE)[:, None]
    result = tl.zeros([SLICES * BLOCK_N, SLICES * ROWS], tl.float32)
    second = result
    for start in range(0, size, BLOCK_K):
        inputs = tl.load(hidden + own_rows * size + (start + down), (own_rows < row_count) & (start + down < size), 0.0)
        offsets, live = own_columns * size + (start + across), (own_columns < width) & (start + across < size)
        result = added(result, weight + offsets, live, inputs, PTX)
        if GATED:
            second = added(second, weights[1] + offsets, live, inputs, PTX)
    release_next(OVERLAP)
    if upcoming.weight is not None:
        prefetch(upcoming, tl.num_programs(1), tl.program_id(1))

    if SLICES > 1:
        result, second = _summed(result, SLICES, BLOCK_N, ROWS), _summed(second, SLICES, BLOCK_N, ROWS)
    if scales is not None:
        result, second = result * unit, second * second_unit
    if squares is not None:
        shrink = tl.rsqrt(tl.sum(sums, 1) / size + epsilon)[None, :]
        result, second = result * shrink, second * shrink
    if biases is not None:
        result += tl.load(bias + columns, columns < width, 0.0).to(tl.float32)
        if GATED:
            second += tl.load(biases[1] + columns, columns < width, 0.0).to(tl.float32)
    if GATED:
        result = result * tl.sigmoid(result) * second
    if residual is not None:
        result = store_for_norm(outputs, result, (skipped, gain), block, rows, row_count, width)
    tl.store(output + targets, result, inside)


def outputs_for(hidden: Tensor, widths: Sequence[int], starts_norm: bool) -> list[Tensor]:
    outputs = [hidden.new_empty(*hidden.shape[:-1], width) for width in widths]
    if starts_norm:
        squares = hidden.new_empty(*hidden.shape[:-1], widths[0] // SQUARED_COLUMNS, dtype=torch.float32)
        outputs += torch.empty_like(outputs[0]), squares
    return outputs


def project(
    hidden: Tensor,
    weights: list[Tensor],
    biases: list[Tensor],
    gated: bool,
    squares: Tensor | None = None,
    epsilon: float = 0,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    upcoming: Tensor | None = None,
    scales: list[Tensor] | None = None,
) -> list[Tensor]:
    size, widths = hidden.shape[-1], tuple(len(weight) for weight in weights[: 1 if gated else None])
    outputs = outputs_for(hidden, widths, residual is not None)
    squares, residual = (None if each is None else each.contiguous() for each in (squares, residual))
    row_count = hidden.numel() // size
    tile_rows = min(max(triton.next_power_of_2(row_count), _LEAST_ROWS), _MOST_ROWS)
    gating, wide, narrow = _TILINGS[form := (weights[0].itemsize, tile_rows * (1 + (row_count > tile_rows)))]
    if form in _FOR_FEW_COLUMNS and sum(widths) <= _FOR_FEW_COLUMNS[form][0]:
        narrow = _FOR_FEW_COLUMNS[form][1]
    block_n, block_k, slices, warps, stages = gating if gated else wide if sum(widths) > size else narrow
    _project[(triton.cdiv(row_count, tile_rows), sum(triton.cdiv(width, block_n) for width in widths))](
        hidden=hidden.contiguous(), row_count=row_count, size=size, weights=tuple(weights), widths=widths,
        biases=tuple(biases) or None, outputs=tuple(outputs), squares=squares, epsilon=float(epsilon),
        residual=residual, norm_weight=norm_weight, upcoming=upcoming_of(upcoming), scales=scales and tuple(scales),
        GATED=gated, ROWS=tile_rows, BLOCK_N=block_n, BLOCK_K=block_k, SLICES=slices, PTX=has_ptx(hidden.device),
        BLOCK_SQUARES=1 if squares is None else triton.next_power_of_2(squares.shape[-1]),
        num_warps=warps, num_stages=stages, **overlap_arguments(hidden.device),
    )  # fmt: skip
    return outputs
