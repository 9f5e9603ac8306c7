"""Causal attention of many queries, over their chunk's near keys and its sample of the far ones.

A first launch fixes each query's top after its nearest keys, which spares the running maximum and the scaling of the
sums. The rare tile in which a far logit is high enough to overflow is done again by a second, with the usual softmax.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels import absent
from sfi_compile.kernels.attention import LOWEST_LOGIT, Attention, output_of
from sfi_compile.kernels.attention.softmax import Query, load_query, query_of
from sfi_compile.kernels.common.addressing import Cache, cache_of, open_head, units_of
from sfi_compile.kernels.common.overlap import register_limit
from sfi_compile.kernels.common.ptx import LOG2_E
from sfi_compile.kernels.prefill import Chunks, Sample, constants
from sfi_compile.kernels.prefill.addressing import logits_of, read_keys, read_values, slots_of, widening

_LOWEST_LOGIT = tl.constexpr(LOWEST_LOGIT)
# As timed on an H100 for heads of 128 16-bit elements. Two programs then fit on a multiprocessor, and take turns.
_TILE_QUERIES, _TILE_KEYS, _HOPPER_REGISTERS = 128, 64, 128
# To base 2: how far a fixed top is above a query's nearest logits. A sum past the second number may have overflowed.
_MARGIN, _OVERFLOW = tl.constexpr(50.0), tl.constexpr(2.0**90)


class Output(NamedTuple):
    data: Tensor
    head: int
    token: int


@triton.jit
def _absorb(softmax: tl.tuple, logits: tl.tensor, v: tl.tensor, FIXED: tl.constexpr) -> tl.tuple:
    """The softmax after one more tile. If its top is `FIXED`, no maximum is sought and no sum is scaled."""
    top, total, weighted = softmax
    if not FIXED:
        new_top = tl.maximum(top, tl.max(logits, 1))
        shrink = tl.exp2(top - new_top)
        top, total, weighted = new_top, total * shrink, weighted * shrink[:, None]
    weights = tl.exp2(logits - top[:, None])
    return top, total + tl.sum(weights, 1), tl.dot(weights.to(v.dtype), v, weighted, input_precision="ieee")


@triton.jit
def _sweep(
    query: Query,
    cache: Cache,
    sample: Sample,
    origin: tl.tuple,
    q: tl.tensor,
    bounds: tl.tuple,
    BLOCK_N: tl.constexpr,
    AHEAD: tl.constexpr,
    FIXED: tl.constexpr,
) -> tl.tuple:
    """The softmax over the tiles that need a mask, the other near ones, and the drawn ones.

    No loop may be entered with nothing to do. For that path, ptxas would wait after every matrix instruction.
    """
    line, count, near, first_query, stop = bounds
    tile, unit = tl.arange(0, BLOCK_N), units_of(cache, origin)[0]
    top, total = tl.full([q.shape[0]], _LOWEST_LOGIT, tl.float32), tl.zeros([q.shape[0]], tl.float32)
    softmax = top, total, tl.zeros([q.shape[0], cache.BLOCK_E], tl.float32)
    diagonal = first_query - (first_query - near) % BLOCK_N
    tl.assume(stop > diagonal)
    for first in tl.range(diagonal, stop, BLOCK_N, num_stages=1):
        slots = slots_of(cache, origin, tl.minimum(first + tile, stop - 1))
        logits = logits_of(query, q, read_keys(cache, origin, slots, q.dtype), unit)
        logits = tl.where(
            first + tile[None, :] <= first_query + tl.arange(0, q.shape[0])[:, None], logits, -float("inf")
        )
        softmax = _absorb(softmax, logits, read_values(cache, origin, slots, q.dtype), False)
    if FIXED:
        softmax = softmax[0] + _MARGIN, softmax[1] * 2.0**-_MARGIN, softmax[2] * 2.0**-_MARGIN
    # A load whose address is itself loaded takes twice the stages.
    if diagonal > near:
        for first in tl.range(near, diagonal, BLOCK_N, num_stages=1 + AHEAD * (1 if cache.pages is None else 2)):
            slots = slots_of(cache, origin, first + tile)
            logits = logits_of(query, q, read_keys(cache, origin, slots, q.dtype), unit)
            softmax = _absorb(softmax, logits, read_values(cache, origin, slots, q.dtype), FIXED)
    if sample.slots is not None and count > 0:
        for first in tl.range(0, count, BLOCK_N, num_stages=1 + AHEAD * 2):
            slots = tl.load(sample.slots + line + first + tile)
            logits = logits_of(query, q, read_keys(cache, origin, slots, q.dtype), unit)
            logits += tl.load(sample.log_weights + line + first + tile)[None, :]
            softmax = _absorb(softmax, logits, read_values(cache, origin, slots, q.dtype), FIXED)
    return softmax


@triton.jit(do_not_specialize=["row", "start", "width", "sampled"])
def _attend_chunks(
    query: Query,
    cache: Cache,
    sample: Sample,
    output: Output,
    sinks: tl.tensor,
    order: tl.tensor,
    unfinished: tl.tensor,
    room: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    width: tl.tensor,
    sampled: tl.tensor,
    CHUNK: tl.constexpr,
    NEAR: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    AHEAD: tl.constexpr,
    FIXED: tl.constexpr,
) -> None:
    """The longest programs start first: those of the dense chunks, and then by `order`."""
    flag = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    if unfinished is not None and not FIXED and tl.load(unfinished + flag) == 0:
        return
    rank = tl.program_id(1) - (tl.cdiv(width, CHUNK) - sampled) * cache.H
    head, chunk = tl.program_id(1) % cache.H, tl.cdiv(width, CHUNK) - 1 - tl.program_id(1) // cache.H
    own, count, near = rank * 0, rank * 0, rank * 0
    if sample.slots is not None and rank >= 0:
        own = tl.load(order + rank).to(tl.int32)
        head, chunk, count = own // sampled, own % sampled, tl.load(sample.counts + own)
        near = tl.maximum(start + chunk * CHUNK - NEAR, 0)
    member, first = tl.program_id(0) % query.G, chunk * CHUNK + tl.program_id(0) // query.G * BLOCK_M
    if first >= width:
        if FIXED:
            tl.store(unfinished + flag, 0)
        return

    tokens, origin = first + tl.arange(0, BLOCK_M), open_head(cache, row, head)
    q = load_query(query, cache, origin[3], member, tokens, tokens < width)
    bounds = own.to(tl.int64) * room, count, near, start + first, start + tl.minimum(first + BLOCK_M, width)
    top, total, weighted = _sweep(query, cache, sample, origin, q, bounds, BLOCK_N, AHEAD, FIXED)
    if FIXED:
        tl.store(unfinished + flag, tl.max(tl.where(total < _OVERFLOW, 0, 1)))
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head * query.G + member).to(tl.float32) * LOG2_E - top)
    dims = tl.arange(0, cache.BLOCK_E)[None, :]
    targets = output.data + (origin[3] * query.G + member) * output.head + tokens[:, None] * output.token + dims
    tl.store(
        targets, weighted * (units_of(cache, origin)[1] / total)[:, None], (tokens[:, None] < width) & (dims < cache.E)
    )


def attend_chunks(attention: Attention, chunks: Chunks, sample: Sample | None) -> Tensor:
    cache, output, wide = cache_of(attention.view), output_of(attention), widening(attention)
    order = None if sample is None else sample.counts.flatten().argsort(descending=True)
    lines, is_narrow = min(_TILE_QUERIES // wide, constants.CHUNK), max(cache.BLOCK_D.value, cache.BLOCK_E.value) <= 64
    grid = constants.CHUNK // lines * attention.group, chunks.total * cache.H.value
    registers = register_limit(output.device, _HOPPER_REGISTERS) if wide == 1 else {}
    # Weights under a fixed top need float32's range.
    unfinished = None if output.dtype == torch.float16 else output.new_empty(grid, dtype=torch.int32)
    for is_fixed in (False,) if unfinished is None else (True, False):
        _attend_chunks[grid](
            query_of(attention), cache, sample or absent(Sample), Output(output, *output.stride()[1:3]),
            attention.sink_logits, order, unfinished, chunks.room if sample else 0,
            row=chunks.row, start=chunks.start, width=chunks.width, sampled=chunks.sampled,
            CHUNK=constants.CHUNK, NEAR=constants.NEAR, BLOCK_M=lines, BLOCK_N=max(_TILE_KEYS // wide, 16),
            AHEAD=2 if is_narrow and output.itemsize == 2 else 1,
            FIXED=is_fixed, num_warps=8 if wide == 1 else 4, **registers,
        )  # fmt: skip
    return output
