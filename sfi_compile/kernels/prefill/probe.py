"""The probes: one kernel chooses them and estimates their denominators, and one gives each far key its share."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels.attention import LOWEST_LOGIT, Attention
from sfi_compile.kernels.attention.softmax import Query, load_query, query_of
from sfi_compile.kernels.common.addressing import Cache, cache_of, open_head, tile_side, units_of
from sfi_compile.kernels.common.ptx import LOG2_E
from sfi_compile.kernels.common.step import round_up
from sfi_compile.kernels.prefill import Chunks, constants
from sfi_compile.kernels.prefill.addressing import golden, hashed, logits_of, read_keys, slots_of, widening

_LOWEST_LOGIT, _RUN = tl.constexpr(LOWEST_LOGIT), tl.constexpr(constants.RUN)
_EXACT_FIRST, _THINNING_BITS = tl.constexpr(constants.EXACT_FIRST), tl.constexpr(constants.THINNING_BITS)
# As timed on an H100 for heads of 128 16-bit elements.
_CHOOSING_TILE, _WEIGHING_TILE, _CHUNKS_A_PROGRAM = 64, 128, 8


class Probes(NamedTuple):
    queries: tl.tensor  # [H, sampled, 2, LINES, BLOCK_D]
    log_sums: Tensor  # [H, sampled, 2, LINES]: of the denominators' squares, to base 2
    LINES: tl.constexpr  # of a half, padded to whole tiles
    RUNS: tl.constexpr  # of a half, for each query head
    CHUNK: tl.constexpr
    NEAR: tl.constexpr


@triton.jit
def _add_to_sum(top: tl.tensor, total: tl.tensor, logits: tl.tensor) -> tl.tuple:
    new_top = tl.maximum(top, tl.max(logits, 1))
    return new_top, total * tl.exp2(top - new_top) + tl.sum(tl.exp2(logits - new_top[:, None]), 1)


@triton.jit(do_not_specialize=["row", "start", "width", "layer"])
def _choose_probes(
    query: Query,
    cache: Cache,
    probes: Probes,
    sinks: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    width: tl.tensor,
    layer: tl.tensor,
    BLOCK_R: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    lines, chunk, head = tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R), tl.program_id(1), tl.program_id(2)
    members, runs = lines % probes.LINES // probes.RUNS, lines % probes.RUNS * 2 + lines // probes.LINES
    begin, live = chunk * probes.CHUNK, members < query.G
    size, far = tl.minimum(width - begin, probes.CHUNK), tl.maximum(start + begin - probes.NEAR, 0)
    places = runs * _RUN + (hashed(start + begin + runs * _RUN, layer, members) % _RUN).to(tl.int32)
    tokens = begin + places * size // probes.CHUNK
    q = load_query(query, cache, head.to(tl.int64), members, tokens, live)
    origin, tile = open_head(cache, row, head), tl.arange(0, BLOCK_N)
    unit = units_of(cache, origin)[0]

    top, total = tl.full([BLOCK_R], _LOWEST_LOGIT, tl.float32), tl.zeros([BLOCK_R], tl.float32)
    thinned = tl.maximum(far - _EXACT_FIRST, 0) >> _THINNING_BITS
    for first in range(0, thinned, BLOCK_N):
        numbers = tl.minimum(first + tile, thinned - 1)
        positions = _EXACT_FIRST + (numbers << _THINNING_BITS) + (golden(numbers) >> 32 - _THINNING_BITS).to(tl.int32)
        logits = logits_of(query, q, read_keys(cache, origin, slots_of(cache, origin, positions), q.dtype), unit)
        top, total = _add_to_sum(top, total, logits + tl.where(first + tile < thinned, 0.0, -float("inf"))[None, :])
    top += _THINNING_BITS
    skipped, stop = thinned << _THINNING_BITS, start + begin + size
    for first in range(0, stop - skipped, BLOCK_N):
        positions = first + tile + tl.where(first + tile < _EXACT_FIRST, 0, skipped)
        k = read_keys(cache, origin, slots_of(cache, origin, tl.minimum(positions, stop - 1)), q.dtype)
        is_seen = positions[None, :] <= start + tokens[:, None]
        top, total = _add_to_sum(top, total, tl.where(is_seen, logits_of(query, q, k, unit), -float("inf")))
    if sinks is not None:
        sink = tl.load(sinks + head * query.G + members, live, 0.0).to(tl.float32) * LOG2_E
        top, total = _add_to_sum(top, total, sink[:, None])

    lines += (head * tl.num_programs(1) + chunk) * 2 * probes.LINES
    tl.store(probes.log_sums + lines, tl.where(live, 2 * (top + tl.log2(total)), float("inf")))
    tl.store(probes.queries + lines[:, None] * cache.BLOCK_D + tl.arange(0, cache.BLOCK_D)[None, :], q)


@triton.jit(do_not_specialize=["row", "start", "sampled", "sink"])
def _weigh_keys(
    query: Query,
    cache: Cache,
    probes: Probes,
    shares: tl.tensor,
    room: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    sampled: tl.tensor,
    sink: tl.tensor,
    TOGETHER: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """A program keeps one tile of keys, and streams the probes of several chunks past it."""
    first_key, head = tl.program_id(0) * BLOCK_N, tl.program_id(2)
    first = tl.maximum(
        tl.program_id(1) * TOGETHER, tl.cdiv(tl.maximum(first_key + probes.NEAR + 1 - start, 0), probes.CHUNK)
    )
    stop = tl.minimum((tl.program_id(1) + 1) * TOGETHER, sampled)
    if first >= stop:
        return
    origin, positions = open_head(cache, row, head), first_key + tl.arange(0, BLOCK_N)
    held = tl.minimum(positions, start + (stop - 1) * probes.CHUNK)
    k = read_keys(cache, origin, slots_of(cache, origin, held), probes.queries.dtype.element_ty)
    unit = units_of(cache, origin)[0]
    for half in range(2 * first, 2 * stop):
        own, total = head * sampled * 2 + half, tl.zeros([BLOCK_N], tl.float32)
        for line in range(0, probes.LINES, BLOCK_R):
            lines = own * probes.LINES + line + tl.arange(0, BLOCK_R)
            q = tl.load(probes.queries + lines[:, None] * cache.BLOCK_D + tl.arange(0, cache.BLOCK_D)[None, :])
            total += tl.sum(tl.exp2(logits_of(query, k, q, unit, 2) - tl.load(probes.log_sums + lines)[None, :]), 1)
        is_far = (positions >= sink) & (positions < start + half // 2 * probes.CHUNK - probes.NEAR)
        total = tl.where(is_far, tl.sqrt(tl.minimum(total, 1.0) / (probes.RUNS * query.G)), 0.0)
        tl.store(shares + own.to(tl.int64) * room + positions, total, positions < room)


def probe(attention: Attention, chunks: Chunks, sink: int) -> Tensor:
    query, cache, wide = query_of(attention), cache_of(attention.view), widening(attention)
    heads, runs, like = cache.H.value, constants.CHUNK // (2 * constants.RUN), attention.query
    tile = min(tile_side(runs * attention.group), max(_WEIGHING_TILE // wide, 16))
    lines = round_up(runs * attention.group, tile)
    probes = Probes(
        like.new_empty(heads, chunks.sampled, 2, lines, cache.BLOCK_D.value),
        like.new_empty(heads, chunks.sampled, 2, lines, dtype=torch.float32),
        *map(tl.constexpr, (lines, runs, constants.CHUNK, constants.NEAR)),
    )
    side = max(_CHOOSING_TILE // wide, 16)
    _choose_probes[(2 * lines // min(tile, side), chunks.sampled, heads)](
        query, cache, probes, attention.sink_logits,
        row=chunks.row, start=chunks.start, width=chunks.width, layer=chunks.layer,
        BLOCK_R=min(tile, side), BLOCK_N=side, num_warps=4, num_stages=2 if torch.version.hip else 3,
    )  # fmt: skip
    shares = like.new_empty(heads, chunks.sampled, 2, chunks.room, dtype=torch.bfloat16)
    side = max(_WEIGHING_TILE // wide, 16)
    _weigh_keys[(triton.cdiv(chunks.room, side), triton.cdiv(chunks.sampled, _CHUNKS_A_PROGRAM), heads)](
        query, cache, probes, shares, chunks.room,
        row=chunks.row, start=chunks.start, sampled=chunks.sampled, sink=sink,
        TOGETHER=_CHUNKS_A_PROGRAM, BLOCK_R=tile, BLOCK_N=side, num_warps=8 if wide == 1 else 4, num_stages=2,
    )  # fmt: skip
    return shares
