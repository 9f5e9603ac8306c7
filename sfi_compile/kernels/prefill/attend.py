"""Causal attention of many queries, over their chunk's near keys and its sample of the far ones."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels import absent
from sfi_compile.kernels.attention import LOWEST_LOGIT, Attention, output_of
from sfi_compile.kernels.attention.softmax import Query, load_query, query_of
from sfi_compile.kernels.common.addressing import Cache, cache_of, open_head, units_of
from sfi_compile.kernels.common.ptx import LOG2_E
from sfi_compile.kernels.prefill import Chunks, Sample, constants
from sfi_compile.kernels.prefill.addressing import logits_of, read_keys, read_values, slots_of, widening

_LOWEST_LOGIT = tl.constexpr(LOWEST_LOGIT)
_MARGIN, _OVERFLOW = tl.constexpr(50.0), tl.constexpr(2.0**90)
ATTEND = dict(BLOCK_M=128, BLOCK_N=64, num_warps=8, num_stages=3, STAGES=5, FIXED=True, SKEWED=True)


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
def _tile_slots(cache: Cache, origin: tl.tuple, drawn: tl.tensor, first: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    places = first + tl.arange(0, BLOCK_N)
    return slots_of(cache, origin, places) if drawn is None else tl.load(drawn + places)


@triton.jit
def _unmasked(
    query: Query,
    cache: Cache,
    origin: tl.tuple,
    q: tl.tensor,
    softmax: tl.tuple,
    drawn: tl.tensor,
    log_weights: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
    FIXED: tl.constexpr,
    SKEWED: tl.constexpr,
) -> tl.tuple:
    """The softmax after whole tiles of positions, or of the `drawn` slots."""
    unit = units_of(cache, origin)[0]
    if FIXED and SKEWED:
        top, total, weighted = softmax
        weights = tl.zeros([q.shape[0], BLOCK_N], tl.float32)
        for first in tl.range(begin, end, BLOCK_N, num_stages=STAGES):
            k = read_keys(cache, origin, _tile_slots(cache, origin, drawn, first, BLOCK_N), q.dtype)
            v = read_values(cache, origin, _tile_slots(cache, origin, drawn, tl.maximum(first - BLOCK_N, begin), BLOCK_N), q.dtype)
            logits = logits_of(query, q, k, unit)
            weighted = tl.dot(weights.to(v.dtype), v, weighted, input_precision="ieee")
            if drawn is not None:
                logits += tl.load(log_weights + first + tl.arange(0, BLOCK_N))[None, :]
            weights = tl.exp2(logits - top[:, None])
            total += tl.sum(weights, 1)
        last = begin + (end - begin - 1) // BLOCK_N * BLOCK_N
        v = read_values(cache, origin, _tile_slots(cache, origin, drawn, last, BLOCK_N), q.dtype)
        weighted = tl.dot(weights.to(v.dtype), v, weighted, input_precision="ieee")
        softmax = top, total, weighted
    else:
        for first in tl.range(begin, end, BLOCK_N, num_stages=STAGES):
            slots = _tile_slots(cache, origin, drawn, first, BLOCK_N)
            logits = logits_of(query, q, read_keys(cache, origin, slots, q.dtype), unit)
            if drawn is not None:
                logits += tl.load(log_weights + first + tl.arange(0, BLOCK_N))[None, :]
            softmax = _absorb(softmax, logits, read_values(cache, origin, slots, q.dtype), FIXED)
    return softmax


@triton.jit
def _sweep(
    query: Query,
    cache: Cache,
    sample: Sample,
    origin: tl.tuple,
    q: tl.tensor,
    bounds: tl.tuple,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
    FIXED: tl.constexpr,
    SKEWED: tl.constexpr,
) -> tl.tuple:
    NEAR_STAGES: tl.constexpr = STAGES if cache.pages is not None else (STAGES + 1) // 2
    line, count, near, first_query, stop = bounds
    tile, unit = tl.arange(0, BLOCK_N), units_of(cache, origin)[0]
    top, total = tl.full([q.shape[0]], _LOWEST_LOGIT, tl.float32), tl.zeros([q.shape[0]], tl.float32)
    softmax = top, total, tl.zeros([q.shape[0], cache.BLOCK_E], tl.float32)
    diagonal = first_query - (first_query - near) % BLOCK_N
    tl.assume(stop > diagonal)
    for first in tl.range(diagonal, stop, BLOCK_N, num_stages=1):
        slots = slots_of(cache, origin, tl.minimum(first + tile, stop - 1))
        logits = logits_of(query, q, read_keys(cache, origin, slots, q.dtype), unit)
        is_seen = first + tile[None, :] <= first_query + tl.arange(0, q.shape[0])[:, None]
        softmax = _absorb(
            softmax, tl.where(is_seen, logits, -float("inf")), read_values(cache, origin, slots, q.dtype), False
        )
    if FIXED:
        softmax = softmax[0] + _MARGIN, softmax[1] * 2.0**-_MARGIN, softmax[2] * 2.0**-_MARGIN
    if diagonal > near:
        softmax = _unmasked(query, cache, origin, q, softmax, None, None, near, diagonal, BLOCK_N, NEAR_STAGES, FIXED, SKEWED)
    if sample.slots is not None and count > 0:
        softmax = _unmasked(query, cache, origin, q, softmax, sample.slots + line, sample.log_weights + line, 0, count, BLOCK_N, STAGES, FIXED, SKEWED)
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
    STAGES: tl.constexpr,
    FIXED: tl.constexpr,
    SKEWED: tl.constexpr,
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
    top, total, weighted = _sweep(query, cache, sample, origin, q, bounds, BLOCK_N, STAGES, FIXED, SKEWED)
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
    own = ATTEND | dict(BLOCK_M=min(ATTEND["BLOCK_M"] // wide, constants.CHUNK), BLOCK_N=ATTEND["BLOCK_N"] // wide)
    grid = constants.CHUNK // own["BLOCK_M"] * attention.group, chunks.total * cache.H.value
    fixes = own.pop("FIXED") and attention.query.dtype != torch.float16
    unfinished = output.new_empty(grid, dtype=torch.int32) if fixes else None
    for is_fixed in (True, False) if fixes else (False,):
        _attend_chunks[grid](
            query_of(attention), cache, sample or absent(Sample), Output(output, *output.stride()[1:3]),
            attention.sink_logits, order, unfinished, chunks.room if sample else 0,
            row=chunks.row, start=chunks.start, width=chunks.width, sampled=chunks.sampled,
            CHUNK=constants.CHUNK, NEAR=constants.NEAR, FIXED=is_fixed, **own,
        )  # fmt: skip
    return output
