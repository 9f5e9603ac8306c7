"""Ranks, positions and candidates, for the Triton kernels."""

import triton
import triton.language as tl


@triton.jit
def load_span(spans: tl.tensor, row: tl.tensor) -> tl.tuple:
    """A row's first valid position, the number of them, and whether masked positions lie in between."""
    first = tl.load(spans + 3 * row)
    count = tl.load(spans + 3 * row + 1)
    end = tl.load(spans + 3 * row + 2)
    return first, count, end - first != count


@triton.jit
def positions_of(
    ranks: tl.tensor, live: tl.tensor, first: tl.tensor, has_holes: tl.tensor, row_positions: tl.tensor
) -> tl.tensor:
    return tl.where(has_holes, tl.load(row_positions + ranks, mask=live & has_holes, other=0), first + ranks)


@triton.jit
def ranks_of(
    where: tl.tensor, first: tl.tensor, count: tl.tensor, has_holes: tl.tensor, row_positions: tl.tensor
) -> tl.tensor:
    """The inverse of `positions_of`: by bisection, where the row has holes."""
    ranks = tl.where(has_holes, 0, where - first)
    span = tl.where(has_holes, count, 1)
    while span > 1:
        half = span // 2
        ranks += tl.where(tl.load(row_positions + ranks + half) <= where, half, 0)
        span -= half
    return ranks


@triton.jit
def load_candidates(spans: tl.tensor, row: tl.tensor, sink: tl.tensor, recent: tl.tensor) -> tl.tuple:
    """The first candidate's rank, and the number of candidates."""
    recent_start = tl.maximum(tl.load(spans + 3 * row + 1) - recent, 0)
    start = tl.minimum(sink, recent_start)
    return start, recent_start - start


@triton.jit
def my_chunk(
    spans: tl.tensor, slow: tl.tensor, sink: tl.tensor, recent: tl.tensor, H: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tuple:
    """This program's head and candidates, the head's first candidate rank and count, and whether to skip them."""
    index = tl.program_id(0).to(tl.int64)
    start, count = load_candidates(spans, index // H, sink, recent)
    idle = (tl.load(slow + index) == 0) | (tl.program_id(1) * CHUNK >= count)
    return index, tl.program_id(1) * CHUNK + tl.arange(0, CHUNK), start, count, idle
