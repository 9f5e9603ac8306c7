"""One launch, which reads each weight where it is."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels.linear import PROJECTED_ROWS, SQUARED_COLUMNS
from sfi_compile.kernels.overlap import Upcoming, await_inputs, overlap_arguments, prefetch, release_next, upcoming_of

_SQUARED = tl.constexpr(SQUARED_COLUMNS)
# Columns and inputs a tile, warps and stages, by rows a tile, as timed on an H100: for a gated pair, for a layer that
# widens, and for any other. Narrow tiles fill the GPU with the last, until re-reading the rows costs more.
_TILINGS = {
    16: ((32, 128, 2, 4), (64, 128, 4, 6), (16, 512, 2, 4)),
    32: ((64, 64, 4, 4), (64, 128, 4, 6), (64, 128, 4, 8)),
    64: ((64, 64, 4, 4), (64, 128, 4, 6), (64, 128, 4, 6)),
}


@triton.jit(do_not_specialize=["row_count"])
def _project(
    hidden: tl.tensor,
    row_count: tl.tensor,
    weights: tl.tuple,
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
    BLOCK_SQUARES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program computes `BLOCK_N` columns of one output, for `ROWS` rows."""
    await_inputs(OVERLAP)
    block, weight, output, width = tl.program_id(0), weights[0], outputs[0], widths[0].to(tl.int32)
    bias = biases[0] if biases is not None else None
    for which in tl.static_range(1, len(widths)):
        if block >= tl.cdiv(width, BLOCK_N):
            block -= tl.cdiv(width, BLOCK_N)
            weight, output, width = weights[which], outputs[which], widths[which].to(tl.int32)
            if biases is not None:
                bias = biases[which]
    columns, rows = (block * BLOCK_N + tl.arange(0, BLOCK_N))[:, None], tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    targets, inside = rows[None, :] * width + columns, (rows[None, :] < row_count) & (columns < width)

    # Loaded now, so that nothing waits for them after the loop.
    if squares is not None:
        parts, part_count = tl.arange(0, BLOCK_SQUARES)[None, :], size // _SQUARED
        sums = tl.load(
            squares + rows[:, None] * part_count + parts, (rows[:, None] < row_count) & (parts < part_count), 0.0
        )
    if residual is not None:
        skipped, gain = tl.load(residual + targets, inside, 0.0), tl.load(norm_weight + columns, columns < width, 0.0)

    result, second = tl.zeros([BLOCK_N, ROWS], tl.float32), tl.zeros([BLOCK_N, ROWS], tl.float32)
    for start in range(0, size, BLOCK_K):
        along = (start + tl.arange(0, BLOCK_K))[None, :]
        inputs = tl.load(hidden + rows[:, None] * size + along, (rows[:, None] < row_count) & (along < size), 0.0)
        offsets, live = columns * size + along, (columns < width) & (along < size)
        result = tl.dot(tl.load(weight + offsets, live, 0.0, eviction_policy="evict_first"), inputs.T, result)
        if GATED:
            second = tl.dot(tl.load(weights[1] + offsets, live, 0.0, eviction_policy="evict_first"), inputs.T, second)
    release_next(OVERLAP)
    if upcoming.weight is not None:
        prefetch(upcoming, tl.num_programs(0), tl.program_id(0))

    if squares is not None:
        scale = tl.rsqrt(tl.sum(sums, 1) / size + epsilon)[None, :]
        result, second = result * scale, second * scale
    if biases is not None:
        result += tl.load(bias + columns, columns < width, 0.0).to(tl.float32)
        if GATED:
            second += tl.load(biases[1] + columns, columns < width, 0.0).to(tl.float32)
    if GATED:
        result = result * tl.sigmoid(result) * second
    if residual is not None:
        result = (result + skipped.to(tl.float32)).to(skipped.dtype).to(tl.float32)
        tl.store(outputs[1] + targets, result * gain.to(tl.float32), inside)
        groups = (block * (BLOCK_N // _SQUARED) + tl.arange(0, BLOCK_N // _SQUARED))[:, None]
        squared = tl.sum(tl.reshape(result * result, [BLOCK_N // _SQUARED, _SQUARED, ROWS]), 1)
        wanted = (rows[None, :] < row_count) & (groups < width // _SQUARED)
        tl.store(outputs[2] + rows[None, :] * (width // _SQUARED) + groups, squared, wanted)
    tl.store(output + targets, result, inside)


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
) -> list[Tensor]:
    *rows, size = hidden.shape
    widths = tuple(len(weight) for weight in weights[: 1 if gated else None])
    outputs = [hidden.new_empty(*rows, width) for width in widths]
    if residual is not None:
        outputs += [
            torch.empty_like(outputs[0]),
            hidden.new_empty(*rows, widths[0] // SQUARED_COLUMNS, dtype=torch.float32),
        ]
    squares, residual = (None if each is None else each.contiguous() for each in (squares, residual))
    row_count = hidden.numel() // size
    tile_rows = min(max(triton.next_power_of_2(row_count), PROJECTED_ROWS), max(_TILINGS))
    gating, wide, narrow = _TILINGS[tile_rows]
    block_n, block_k, warps, stages = gating if gated else wide if sum(widths) > size else narrow
    _project[(sum(triton.cdiv(width, block_n) for width in widths), triton.cdiv(row_count, tile_rows))](
        hidden=hidden.contiguous(), row_count=row_count, size=size, weights=tuple(weights), widths=widths,
        biases=tuple(biases) or None, outputs=tuple(outputs), squares=squares, epsilon=float(epsilon),
        residual=residual, norm_weight=norm_weight, upcoming=upcoming_of(upcoming),
        GATED=gated, ROWS=tile_rows, BLOCK_N=block_n, BLOCK_K=block_k,
        BLOCK_SQUARES=1 if squares is None else triton.next_power_of_2(squares.shape[-1]),
        num_warps=warps, num_stages=stages, **overlap_arguments(hidden.device),
    )  # fmt: skip
    return outputs
