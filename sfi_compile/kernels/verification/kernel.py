"""One pass over the cache. A program multiplies part of a head's positions with the query heads of several tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels import absent, verification
from sfi_compile.kernels.attention import LOWEST_LOGIT, Attention
from sfi_compile.kernels.attention.parts import (
    Parts,
    allocate_parts,
    merge,
    programs_for,
    resident_programs,
    share_out,
    store_part,
)
from sfi_compile.kernels.attention.softmax import Query, absorb, capped, empty_softmax, load_query, norms_of, query_of
from sfi_compile.kernels.overlap import Upcoming, await_inputs, overlap_arguments, prefetch, upcoming_of
from sfi_compile.kernels.step import BLOCK, Batch, Step
from sfi_compile.kernels.verification import Masses
from sfi_compile.kernels.view.kernel import Cache, cache_of, first_position, open_head, positions_of, read

# As timed on an H100 for heads of 128 16-bit elements.
_TILE_POSITIONS = 64
_LEAST_LINES, _MOST_LINES = 16, 64
_PROGRAMS_PER_SM = 2
_STAGES = 2 if torch.version.hip else 3  # a third would not fit in AMD's 64 KB of shared memory

_BLOCK = tl.constexpr(BLOCK)
_LOWEST_LOGIT = tl.constexpr(LOWEST_LOGIT)
_MOST_QUERIES = tl.constexpr(verification.MOST_QUERIES)
_LANDMARKS = tl.constexpr(verification.LANDMARKS)
_FIRST_LANDMARKS = tl.constexpr(verification.FIRST_LANDMARKS)
_LEAST_ON_LANDMARKS = tl.constexpr(verification.LEAST_ON_LANDMARKS)
_STEPS_PER_NAT = tl.constexpr(verification.STEPS_PER_NAT)
_LEAST_LOG_MASS = tl.constexpr(verification.LEAST_LOG_MASS)


@triton.jit
def _causal_logits(query: Query, q: tl.tensor, k: tl.tensor, ranks: tl.tensor, newest: tl.tensor) -> tl.tensor:
    """Not -inf where hidden, since a query may see nothing of a part."""
    logits = capped(query, tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee") * query.scale)
    return tl.where(ranks[None, :] <= newest[:, None], logits, _LOWEST_LOGIT)


@triton.jit
def _log_sums(logits: tl.tensor) -> tl.tensor:
    top = tl.max(logits, 1)
    return top + tl.log(tl.sum(tl.exp(logits - top[:, None]), 1))


@triton.jit(do_not_specialize=["head_count", "width"])
def _verify(
    query: Query,
    cache: Cache,
    batch: Batch,
    parts: Parts,
    masses: Masses,
    upcoming: Upcoming,
    offsets: tl.tensor,
    head_count: tl.tensor,
    width: tl.tensor,
    BLOCK_W: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Where one tile cannot hold all queries, neighbouring programs take the others, and find K and V in L2."""
    await_inputs(OVERLAP)
    every_head, program = tl.arange(0, BLOCK_HEADS), tl.program_id(1)
    exists = every_head < head_count
    # An empty row still gets a tile, so that some program writes its result.
    head_tiles = tl.maximum(tl.cdiv(tl.load(batch.lengths + every_head // cache.H, exists, 0), BLOCK_N), 1)
    share = share_out(tl.where(exists, head_tiles, 0), program, tl.num_programs(1) - head_count)
    if program >= share.all_parts:
        return

    row, head, lines = share.index // cache.H, share.index % cache.H, tl.arange(0, BLOCK_W * BLOCK_G)
    length, count = tl.load(batch.lengths + row), tl.load(batch.queries + row)
    origin, first = open_head(cache, row, head), first_position(batch, row)
    tokens, members = tl.program_id(0) * BLOCK_W + lines // BLOCK_G, lines % BLOCK_G
    is_query = (tokens < width) & (members < query.G)
    q = load_query(query, cache, share.index, members, tokens, is_query)
    newest = tl.minimum(length - count + tokens, length - 1)
    if batch.oldest is not None:
        oldest = tl.load(batch.oldest + row * width + tokens, tokens < count, 0)
    if masses.data is not None:
        marks = tl.arange(0, _LANDMARKS)
        marks += tl.where(marks < _FIRST_LANDMARKS, 0, tl.maximum(length - _LANDMARKS, 0))
        landmarks = read(cache, origin, positions_of(batch, row, first, marks, marks < length), marks < length)[0]
        log_sums = _log_sums(_causal_logits(query, q, landmarks, marks, newest))
        own_tokens = (tl.program_id(0) * BLOCK_W + tl.arange(0, BLOCK_W))[:, None]
        offset = tl.load(offsets + row).to(tl.int64) * _BLOCK
        targets = masses.data + (head * _MOST_QUERIES + own_tokens) * masses.size + offset

    top, total, weighted = empty_softmax(BLOCK_W * BLOCK_G, cache.BLOCK_E)
    for tile in range(share.first_tile, tl.minimum(share.end_tile, tl.cdiv(length, BLOCK_N))):
        ranks = tile * BLOCK_N + tl.arange(0, BLOCK_N)
        k, v = read(cache, origin, positions_of(batch, row, first, ranks, ranks < length), ranks < length)
        logits = _causal_logits(query, q, k, ranks, newest)
        if batch.oldest is not None:
            logits = tl.where(ranks[None, :] >= oldest[:, None], logits, _LOWEST_LOGIT)
        top, total, weighted, weights, _ = absorb(top, total, weighted, logits, v.to(q.dtype))
        if masses.data is not None:
            factors = tl.where(is_query, 1 / tl.maximum(tl.exp(log_sums - top), _LEAST_ON_LANDMARKS), 0.0)
            mass = tl.sum(tl.reshape(weights * factors[:, None], [BLOCK_W, BLOCK_G, BLOCK_N]), 1)
            steps = (tl.log(tl.maximum(mass, 1e-30)) - _LEAST_LOG_MASS) * _STEPS_PER_NAT
            tl.store(targets + ranks[None, :], tl.clamp(steps, 0.0, 255.0).to(tl.uint8), own_tokens < count)
            if masses.key_norms is not None:
                tl.store(masses.key_norms + head * masses.size + offset + ranks, norms_of(k))

    store_part(parts, share, (program * width + tokens) * query.G + members, is_query, (top, total, weighted), cache.E)
    if upcoming.weight is not None:
        prefetch(upcoming, share.all_parts, program)


def verify(attention: Attention, step: Step, masses: Masses | None) -> Tensor:
    cache, query, block_g = cache_of(attention.view), attention.query, triton.next_power_of_2(attention.group)
    widening = max(1, max(cache.BLOCK_D.value, cache.BLOCK_E.value) * query.element_size() // 256)
    lines = max(min(triton.next_power_of_2(query.shape[2]) * block_g, _MOST_LINES // widening), _LEAST_LINES, block_g)
    blocks = triton.cdiv(query.shape[2], lines // block_g)
    parts = allocate_parts(
        attention, programs_for(step.slow.numel(), max(resident_programs(query.device, _PROGRAMS_PER_SM) // blocks, 1))
    )
    _verify[(blocks, len(parts.outputs))](
        query_of(attention), cache, step.batch, parts, masses or absent(Masses), upcoming_of(attention.upcoming),
        offsets=step.offsets, head_count=len(parts.ranges), width=query.shape[2],
        BLOCK_W=lines // block_g, BLOCK_G=block_g,
        BLOCK_N=max(16, _TILE_POSITIONS // widening // max(1, lines // _MOST_LINES)),
        BLOCK_HEADS=max(32, triton.next_power_of_2(len(parts.ranges))),
        num_warps=4, num_stages=_STAGES if widening == 1 else 2, **overlap_arguments(query.device),
    )  # fmt: skip
    return merge(attention, step, parts)
