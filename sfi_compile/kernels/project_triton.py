"""Linear layers of a decode step that share their input, in one launch that reads each weight where it is."""

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels.buffers import PROJECTED_ROWS
from sfi_compile.kernels.overlap_triton import await_inputs, overlap_arguments

_PREFETCH_BYTES = 8 * 2**20  # about what the memory can deliver while the small kernels between two projections run
_LINE = tl.constexpr(64)  # 16-bit elements in a cache line


@triton.jit
def _prefetch(source: tl.tensor, lines: tl.tensor) -> None:
    """All programs together ask for the first `lines` cache lines, and none waits for them."""
    for start in range(tl.program_id(0) * 128, lines, tl.num_programs(0) * 128):
        targets = source + tl.minimum(start + tl.arange(0, 128), lines - 1) * _LINE
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [targets], tl.int32, False, 1)


@triton.jit(do_not_specialize=["row_count", "upcoming_lines"])
def _project(
    hidden: tl.tensor,
    row_count: tl.tensor,
    weights: tl.tuple,
    biases: tl.tuple,
    outputs: tl.tuple,
    upcoming: tl.tensor,
    upcoming_lines: tl.tensor,
    widths: tl.tuple,
    size: tl.tensor,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program computes `BLOCK_N` columns of one output, for all rows."""
    await_inputs(OVERLAP, True)
    block, weight, output, width = tl.program_id(0), weights[0], outputs[0], widths[0].to(tl.int32)
    bias = biases[0] if biases is not None else None
    for which in tl.static_range(1, len(outputs)):
        if block >= tl.cdiv(width, BLOCK_N):
            block -= tl.cdiv(width, BLOCK_N)
            weight, output, width = weights[which], outputs[which], widths[which].to(tl.int32)
            if biases is not None:
                bias = biases[which]

    columns = (block * BLOCK_N + tl.arange(0, BLOCK_N))[:, None]
    rows = tl.arange(0, ROWS)
    result, second = tl.zeros([BLOCK_N, ROWS], tl.float32), tl.zeros([BLOCK_N, ROWS], tl.float32)
    for start in range(0, size, BLOCK_K):
        along = (start + tl.arange(0, BLOCK_K))[None, :]
        inputs = tl.load(hidden + rows[:, None] * size + along, (rows[:, None] < row_count) & (along < size), 0.0)
        offsets, live = columns * size + along, (columns < width) & (along < size)
        result = tl.dot(tl.load(weight + offsets, live, 0.0, eviction_policy="evict_first"), inputs.T, result)
        if GATED:
            second = tl.dot(tl.load(weights[1] + offsets, live, 0.0, eviction_policy="evict_first"), inputs.T, second)
    if OVERLAP and upcoming is not None:
        _prefetch(upcoming, upcoming_lines)

    if biases is not None:
        result += tl.load(bias + columns, columns < width, 0.0).to(tl.float32)
        if GATED:
            second += tl.load(biases[1] + columns, columns < width, 0.0).to(tl.float32)
    if GATED:
        result = result * tl.sigmoid(result) * second
    tl.store(output + rows[None, :] * width + columns, result, (rows[None, :] < row_count) & (columns < width))


def project(
    hidden: Tensor, weights: list[Tensor], biases: list[Tensor], gated: bool, upcoming: Tensor | None
) -> list[Tensor]:
    size, widths = hidden.shape[-1], tuple(len(weight) for weight in weights[: 1 if gated else None])
    outputs = [hidden.new_empty(*hidden.shape[:-1], width) for width in widths]
    block_n, block_k, warps, stages = _tiling(sum(widths), size, gated)
    lines = 0 if upcoming is None else min(upcoming.nbytes, _PREFETCH_BYTES // (1 + gated)) // 128
    _project[(sum(triton.cdiv(width, block_n) for width in widths),)](
        hidden.contiguous(), hidden.numel() // size, tuple(weights), tuple(biases) or None, tuple(outputs),
        upcoming, lines, widths, size, GATED=gated, ROWS=PROJECTED_ROWS, BLOCK_N=block_n, BLOCK_K=block_k,
        num_warps=warps, num_stages=stages, **overlap_arguments(hidden.device),
    )  # fmt: skip
    return outputs


def _tiling(width: int, size: int, gated: bool) -> tuple[int, int, int, int]:
    """Columns and inputs a tile, warps and stages, as timed on an H100. Few columns need narrow tiles to fill it."""
    if gated:
        return 64, 64, 4, 5
    return (64, 128, 4, 6) if width >= size else (16, 512, 2, 4)
