"""One program scans one stratum of one head, and keeps its logits in registers until it has drawn from them.

A product has 16 columns, which is more than most groups need. So a line of its input holds several positions, and the
queries are laid out block by block, to give each position its own columns.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels import absent
from sfi_compile.kernels.attention import LOWEST_LOGIT, Attention
from sfi_compile.kernels.attention.softmax import Query, query_of, with_terms
from sfi_compile.kernels.draw import GRANULE, STRATUM
from sfi_compile.kernels.draw.kernel import Stratum, draw_stratum, is_candidate, ranks_at, stratum_of
from sfi_compile.kernels.overlap import await_inputs, overlap_arguments
from sfi_compile.kernels.scan import TEMPERING
from sfi_compile.kernels.sketch import Aim
from sfi_compile.kernels.step import BLOCK, PAPER_SUMS, Batch, Evidence, Heads, Ranking, Step
from sfi_compile.kernels.view.kernel import Cache, cache_of, first_position, positions_of
from sfi_compile.kernels.view.sketch import Stored, locate, open_stored, sketch_of

_BLOCK = tl.constexpr(BLOCK)
_STRATUM = tl.constexpr(STRATUM)
_GRANULE = tl.constexpr(GRANULE)
_TEMPERING = tl.constexpr(TEMPERING)
_LOWEST_LOGIT = tl.constexpr(LOWEST_LOGIT)
_SUMS = tl.constexpr(PAPER_SUMS)
_COLUMNS = tl.constexpr(16)
_STAGE_BYTES = 32 * 1024
TUNE = {}


class _Plan(NamedTuple):
    slow: Tensor
    offsets: Tensor
    totals: Tensor | None
    sink: int
    recent: int
    selected: int
    CHUNKS: tl.constexpr  # of `totals`
    BITS: tl.constexpr
    MEMBERS: tl.constexpr  # query heads a pass
    LINES: tl.constexpr  # of a tile
    STAGES: tl.constexpr
    HAS_PTX: tl.constexpr


@triton.jit
def _plane(codes: tl.tensor, SHIFT: tl.constexpr, plan: _Plan) -> tl.tensor:
    if plan.HAS_PTX:  # four bytes an instruction
        MASK: tl.constexpr = (2**plan.BITS - 1) * 0x01010101
        ASSEMBLY: tl.constexpr = _unpacking(SHIFT, MASK)
        levels = tl.inline_asm_elementwise(ASSEMBLY, "=r,r", [codes], tl.int8, True, 4)
    else:
        levels = ((codes >> SHIFT) & (2**plan.BITS - 1)).to(tl.int8)
    return levels


@triton.constexpr_function
def _unpacking(shift: int, mask: int) -> str:
    return f"shr.b32 $0, $1, {shift}; and.b32 $0, $0, {mask};"


@triton.jit
def _stacked(tiles: tl.tuple) -> tl.tensor:
    if len(tiles) == 1:
        whole = tiles[0]
    else:
        halves = tl.join(_stacked(tiles[: len(tiles) // 2]), _stacked(tiles[len(tiles) // 2 :]))
        whole = tl.reshape(tl.permute(halves, 2, 0, 1), 2 * halves.shape[0], _COLUMNS)
    return whole


@triton.jit
def _products(
    cache: Cache, codes: Stored, plan: _Plan, stratum: Stratum, index: tl.tensor, queries: tl.tensor, count: tl.tensor
) -> tl.tensor:
    """[STRATUM, MEMBERS], of the codes with the `count` queries that `queries` points to."""
    POSITIONS: tl.constexpr = _COLUMNS // plan.MEMBERS  # of a line
    PLANES: tl.constexpr = 8 // plan.BITS
    TILES: tl.constexpr = _STRATUM // POSITIONS // plan.LINES
    row, cells, columns = (
        index // cache.H,
        tl.arange(0, POSITIONS * codes.WIDTH)[None, :],
        tl.arange(0, _COLUMNS)[:, None],
    )
    # In this order, a thread's columns are those of one position.
    members = columns % 2 + columns // (2 * POSITIONS) * 2
    sources = queries + members * PLANES * codes.WIDTH + cells % codes.WIDTH
    is_own = (cells // codes.WIDTH == columns // 2 % POSITIONS) & (members < count)
    planes = ()
    for plane in tl.static_range(PLANES):
        planes += (tl.trans(tl.load(sources + plane * codes.WIDTH, is_own, 0)),)

    start, tiles = open_stored(codes, cache, row, index % cache.H), ()
    for _ in tl.static_range(TILES):
        tiles += (tl.zeros([plan.LINES, _COLUMNS], tl.int32),)
    for tile in tl.range(TILES, num_stages=plan.STAGES):
        ranks = ranks_at(stratum, (tl.arange(0, plan.LINES)[:, None] + tile * plan.LINES) * POSITIONS)
        lines = locate(codes, start, cache, row, ranks, ranks < stratum.stop)
        loaded = tl.load(lines + cells // codes.WIDTH * codes.POSITION + cells % codes.WIDTH, ranks < stratum.stop, 0)
        product = tl.zeros([plan.LINES, _COLUMNS], tl.int32)
        for plane in tl.static_range(PLANES):
            product = tl.dot(_plane(loaded, plane * plan.BITS, plan), planes[plane], product, out_dtype=tl.int32)
        tiles = tiles[1:] + (product,)
    whole = tl.reshape(_stacked(tiles), _STRATUM // POSITIONS, plan.MEMBERS // 2, POSITIONS, 2)
    return tl.reshape(tl.permute(whole, 0, 2, 1, 3), _STRATUM, plan.MEMBERS)


@triton.jit
def _log_sums(logits: tl.tensor) -> tl.tensor:
    top = tl.maximum(tl.max(logits, 0), _LOWEST_LOGIT)
    return top + tl.log(tl.maximum(tl.sum(tl.exp(logits - top[None, :]), 0), 1.0))


@triton.jit
def _log_add(one: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.maximum(one, other) + tl.log(1 + tl.exp(-tl.abs(one - other)))


@triton.jit
def _scan(
    query: Query,
    cache: Cache,
    codes: Stored,
    scales: Stored,
    batch: Batch,
    heads: Heads,
    aim: Aim,
    plan: _Plan,
    evidence: Evidence,
    OVERLAP: tl.constexpr,
) -> None:
    """The kernel before it has waited for the step's flags, so they can be loaded early."""
    index = tl.program_id(1).to(tl.int64)
    row, head = index // cache.H, index % cache.H
    length, slot, offset = tl.load(batch.lengths + row), tl.load(batch.slots + row), tl.load(plan.offsets + row)
    stratum = stratum_of(tl.program_id(0), plan.sink, length - plan.recent)
    is_idle = (stratum.number >= stratum.count) | (tl.load(plan.slow + index) == 0)
    await_inputs(OVERLAP)
    if is_idle:
        return
    granules = ranks_at(stratum, tl.arange(0, _STRATUM // _GRANULE) * _GRANULE)[:, None]
    sources = locate(scales, open_stored(scales, cache, row, head), cache, row, granules, granules < stratum.stop)
    scale = tl.load(sources + tl.arange(0, _GRANULE)[None, :] * scales.POSITION, granules < stratum.stop, 0.0)
    ranks = ranks_at(stratum, tl.arange(0, _STRATUM))
    live, log_weights = is_candidate(stratum, ranks), tl.full([_STRATUM], float("-inf"), tl.float32)

    for first in tl.range(0, query.G, plan.MEMBERS, num_stages=1):
        members = first + tl.arange(0, plan.MEMBERS)
        exists, terms = members < query.G, aim.terms + index * 3 * query.G + members
        unit, shift = tl.load(terms, exists, 0.0), tl.load(terms + query.G, exists, 0.0)
        anchors = tl.load(terms + 2 * query.G, exists, float("inf"))
        centres = aim.offsets + (head * aim.blocks + offset + granules // _BLOCK) * query.G + members[None, :]
        centre = tl.load(centres, (granules < stratum.stop) & exists[None, :], 0.0)
        queries = aim.query + (index * query.G + first) * (codes.WIDTH * 8 // plan.BITS)
        products = _products(cache, codes, plan, stratum, index, queries, query.G - first).to(tl.float32)
        products = tl.reshape(products * unit[None, :] + shift[None, :], _STRATUM // _GRANULE, _GRANULE, plan.MEMBERS)
        logits = tl.reshape(products * scale.to(tl.float32)[:, :, None] + centre[:, None, :], _STRATUM, plan.MEMBERS)
        where = positions_of(batch, row, first_position(batch, row), ranks, live)
        logits = with_terms(query, logits, row, head, members[None, :], where[:, None], live[:, None])
        log_sums = _log_sums(logits)
        if evidence.logits is None:
            log_sums = _log_add(log_sums + tl.log(stratum.count.to(tl.float32)), anchors)
            log_weights = tl.maximum(log_weights, tl.max(logits - log_sums[None, :], 1))
        else:
            targets = (
                evidence.logits + (head * query.G + members[None, :]) * evidence.size + offset.to(tl.int64) * _BLOCK
            )
            tl.store(targets + ranks[:, None], logits, exists[None, :] & (ranks < stratum.stop)[:, None])
            tl.store(
                plan.totals + (index * (query.G + _SUMS) + members) * plan.CHUNKS + stratum.number, log_sums, exists
            )
    if evidence.logits is None:
        draw_stratum(stratum, log_weights * _TEMPERING, heads, slot * cache.H + head, plan.selected, (length, head))


@triton.jit
def _add_strata(batch: Batch, aim: Aim, plan: _Plan, evidence: Evidence, H: tl.constexpr, G: tl.constexpr) -> None:
    """One program for each query head."""
    index, member, strata = tl.program_id(0), tl.program_id(1), tl.arange(0, plan.CHUNKS)[:, None]
    length = tl.load(batch.lengths + index // H)
    if tl.load(plan.slow + index) != 0:
        sources = plan.totals + (index * (G + _SUMS) + member) * plan.CHUNKS + strata
        log_sum = _log_sums(tl.load(sources, strata * _STRATUM < length - plan.recent, float("-inf")))
        anchors = tl.load(aim.terms + (index * 3 + 2) * G + member)
        tl.store(evidence.log_sums + index * G + member, _log_add(tl.sum(log_sum), anchors))


def scan(attention: Attention, step: Step, aim: Aim, evidence: Evidence | None, ranking: Ranking | None) -> None:
    (codes, scales, _), policy, device = sketch_of(attention.view), step.policy, step.slow.device
    members = 4 if attention.group <= 4 else 8
    warps = TUNE.get("warps", members)
    lines = TUNE.get("lines", 16 * warps)
    stages = TUNE.get("stages", min(max(_STAGE_BYTES // (lines * 16 // members * codes.WIDTH.value), 1), 4))
    totals, chunks = (None, 0) if ranking is None else (ranking.totals, ranking.totals.shape[3])
    limits = policy.sink, policy.recent, policy.selected
    constants = chunks, policy.bits, members, lines, stages, has_ptx(device)
    plan = _Plan._make((step.slow, step.offsets, totals, *limits, *map(tl.constexpr, constants)))
    _scan[(triton.cdiv(aim.capacity, STRATUM), step.slow.numel())](
        query_of(attention), cache_of(attention.view), codes, scales, step.batch, step.heads, aim, plan,
        evidence=evidence or absent(Evidence), num_warps=warps, **TUNE.get("launch", {}), **overlap_arguments(device),
    )  # fmt: skip
    if evidence is not None:
        grid = step.slow.numel(), attention.group
        _add_strata[grid](step.batch, aim, plan, evidence, H=step.slow.shape[1], G=attention.group, num_warps=1)


def has_ptx(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip
