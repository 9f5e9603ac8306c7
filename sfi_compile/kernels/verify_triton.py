"""Dense causal attention for a few query tokens a row, in one pass over the cache.

A program takes part of one head's positions, and multiplies them with a tile whose lines are the G query heads of
several tokens. As in the attention kernel, heads get programs in proportion to their tiles, and a second kernel merges.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels import verification
from sfi_compile.kernels.buffers import LOWEST_LOGIT, Partials, multiprocessors
from sfi_compile.kernels.merge_triton import count_parts, merge
from sfi_compile.kernels.overlap_triton import await_inputs, overlap_arguments, prefetch, prefetch_arguments
from sfi_compile.kernels.softmax_triton import absorb, empty_softmax, load_tile
from sfi_compile.kernels.verification import Verification

# As timed on an H100 for heads of 128 16-bit elements.
_TILE_POSITIONS = 64
_LEAST_LINES, _MOST_LINES = 16, 64
_PROGRAMS_PER_SM = 2
_STAGES = 2 if torch.version.hip else 3  # a third would not fit in AMD's 64 KB of shared memory

_LOWEST_LOGIT = tl.constexpr(LOWEST_LOGIT)
_LANDMARKS = tl.constexpr(verification.LANDMARKS)
_FIRST_LANDMARKS = tl.constexpr(verification.FIRST_LANDMARKS)
_LEAST_ON_LANDMARKS = tl.constexpr(verification.LEAST_ON_LANDMARKS)
_STEPS_PER_NAT = tl.constexpr(verification.STEPS_PER_NAT)
_LEAST_LOG_MASS = tl.constexpr(verification.LEAST_LOG_MASS)


@triton.jit
def _causal_logits(q: tl.tensor, k: tl.tensor, scale: tl.tensor, where: tl.tensor, newest: tl.tensor) -> tl.tensor:
    """Not -inf where hidden, since a query may see nothing of a part."""
    logits = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee") * scale
    return tl.where(where[None, :] <= newest[:, None], logits, _LOWEST_LOGIT)


@triton.jit
def _log_sums(logits: tl.tensor) -> tl.tensor:
    top = tl.max(logits, 1)
    return top + tl.log(tl.sum(tl.exp(logits - top[:, None]), 1))


@triton.jit(do_not_specialize=["head_count", "width", "upcoming_rows", "upcoming_lines"])
def _verify(
    starts: tl.tensor,
    ends: tl.tensor,
    head_count: tl.tensor,
    width: tl.tensor,
    query: tl.tensor,
    query_strides: tl.tuple,
    keys: tl.tensor,
    key_strides: tl.tuple,
    values: tl.tensor,
    value_strides: tl.tuple,
    scale: tl.tensor,
    slot_ranges: tl.tensor,
    part_outputs: tl.tensor,
    part_log_sums: tl.tensor,
    masses: tl.tensor,
    mass_strides: tl.tuple,
    key_norms: tl.tensor,
    upcoming: tl.tensor,
    upcoming_rows: tl.tensor,
    upcoming_stride: tl.tensor,
    upcoming_lines: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    E: tl.constexpr,
    BLOCK_W: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Where one tile cannot hold all queries, neighbouring programs take the others, and find K and V in L2."""
    await_inputs(OVERLAP)
    every_head = tl.arange(0, BLOCK_HEADS)
    exists = every_head < head_count
    # An empty row still gets a tile, so that some program writes its result.
    head_tiles = tl.cdiv(tl.load(ends + every_head // H, mask=exists, other=0), BLOCK_N)
    head_tiles = tl.where(exists, tl.maximum(head_tiles, 1), 0)
    head_parts = count_parts(head_tiles, tl.num_programs(1) - head_count)
    part_ends, slot = tl.cumsum(head_parts, 0), tl.program_id(1)
    if slot >= tl.sum(head_parts):
        return

    index = tl.sum((part_ends <= slot).to(tl.int32)).to(tl.int64)
    row, head = index // H, index % H
    start, end = tl.load(starts + row), tl.load(ends + row)
    first_slot = tl.max(tl.where(part_ends <= slot, part_ends, 0))
    parts = tl.sum(tl.where(every_head == index, head_parts, 0))
    tiles, part = tl.cdiv(end, BLOCK_N).to(tl.int64), slot - first_slot

    lines, dims = tl.arange(0, BLOCK_W * BLOCK_G), tl.arange(0, BLOCK_D)[None, :]
    tokens, members = tl.program_id(0) * BLOCK_W + lines // BLOCK_G, lines % BLOCK_G
    is_query = (tokens < width) & (members < G)
    offsets = row * query_strides[0] + (head * G + members) * query_strides[1] + tokens * query_strides[2]
    q = tl.load(query + offsets[:, None] + dims * query_strides[3], mask=is_query[:, None] & (dims < D), other=0.0)
    newest = tl.minimum(start + tokens, end - 1)
    head_keys = keys + row * key_strides[0] + head * key_strides[1]
    head_values = values + row * value_strides[0] + head * value_strides[1]
    if masses is not None:
        marks = tl.arange(0, _LANDMARKS)
        marks += tl.where(marks < _FIRST_LANDMARKS, 0, tl.maximum(end - _LANDMARKS, 0))
        landmarks = load_tile(head_keys, key_strides, marks, marks < end, D, BLOCK_D)
        log_sums = _log_sums(_causal_logits(q, landmarks, scale, marks, newest))
        own_tokens = (tl.program_id(0) * BLOCK_W + tl.arange(0, BLOCK_W))[:, None]
        own_masses = masses + index * mass_strides[1] + own_tokens * mass_strides[2]

    top, total, weighted = empty_softmax(BLOCK_W * BLOCK_G, BLOCK_E)
    for tile in range((tiles * part // parts).to(tl.int32), (tiles * (part + 1) // parts).to(tl.int32)):
        where = tile * BLOCK_N + tl.arange(0, BLOCK_N)
        k = load_tile(head_keys, key_strides, where, where < end, D, BLOCK_D)
        v = load_tile(head_values, value_strides, where, where < end, E, BLOCK_E)
        logits = _causal_logits(q, k, scale, where, newest)
        top, total, weighted, weights, _ = absorb(top, total, weighted, logits, v.to(q.dtype))
        if masses is not None:
            factors = tl.where(is_query, 1 / tl.maximum(tl.exp(log_sums - top), _LEAST_ON_LANDMARKS), 0.0)
            mass = tl.sum(tl.reshape(weights * factors[:, None], [BLOCK_W, BLOCK_G, BLOCK_N]), 1)
            steps = (tl.log(tl.maximum(mass, 1e-30)) - _LEAST_LOG_MASS) * _STEPS_PER_NAT
            tl.store(own_masses + where[None, :], tl.clamp(steps, 0.0, 255.0).to(tl.uint8), own_tokens < end - start)
        if key_norms is not None:
            wide = k.to(tl.float32)
            tl.store(key_norms + index * mass_strides[2] + where, tl.sqrt(tl.sum(wide * wide, 1)))

    # The largest weight is 1, so only an empty part has a smaller total.
    total = tl.maximum(total, 1.0)
    entries, columns = (slot * width + tokens) * G + members, tl.arange(0, BLOCK_E)[None, :]
    tl.store(part_log_sums + entries, top + tl.log(total), mask=is_query)
    tl.store(
        part_outputs + entries[:, None] * E + columns, weighted / total[:, None], is_query[:, None] & (columns < E)
    )
    if part == 0:
        tl.store(slot_ranges + 2 * index, first_slot)
        tl.store(slot_ranges + 2 * index + 1, first_slot + parts)
    if upcoming is not None:
        prefetch(upcoming, upcoming_rows, upcoming_stride, upcoming_lines, tl.sum(head_parts), slot)


def verify(inputs: Verification) -> Tensor:
    query, keys, values, masses = inputs.query, inputs.keys, inputs.values, inputs.masses
    (rows, heads, _, head_size), value_size, width = keys.shape, values.shape[3], query.shape[2]
    group, head_count = query.shape[1] // heads, rows * heads
    block_d, block_e = (max(16, triton.next_power_of_2(size)) for size in (head_size, value_size))
    block_g, widening = triton.next_power_of_2(group), max(1, max(block_d, block_e) * query.element_size() // 256)
    lines = max(min(triton.next_power_of_2(width) * block_g, _MOST_LINES // widening), _LEAST_LINES, block_g)
    blocks = triton.cdiv(width, lines // block_g)
    resident = max(_PROGRAMS_PER_SM * multiprocessors(query.device) // blocks, 1)
    # A second wave of programs pays only where rounding up could take most of the first.
    slots = resident if 2 * head_count <= resident else resident + head_count

    def scratch(*size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return query.new_empty(size, dtype=dtype)

    log_sums = scratch(slots, width * group)
    parts = Partials(
        scratch(*log_sums.shape, value_size), log_sums, log_sums, scratch(rows, heads, 2, dtype=torch.int32)
    )
    _verify[(blocks, slots)](
        inputs.starts, inputs.ends, head_count, width, query, query.stride(), keys, keys.stride(), values,
        values.stride(), inputs.scale, parts.slot_ranges, parts.outputs, parts.log_sums,
        masses, (0, 0, 0, 0) if masses is None else masses.stride(), inputs.key_norms,
        *prefetch_arguments(inputs.upcoming),
        H=heads, G=group, D=head_size, E=value_size, BLOCK_W=lines // block_g, BLOCK_G=block_g, BLOCK_D=block_d,
        BLOCK_E=block_e, BLOCK_N=max(16, _TILE_POSITIONS // widening // max(1, lines // _MOST_LINES)),
        BLOCK_HEADS=max(32, triton.next_power_of_2(head_count)), num_warps=4,
        num_stages=_STAGES if widening == 1 else 2, **overlap_arguments(query.device),
    )  # fmt: skip
    output = query.new_empty(rows, heads, width, group, value_size)
    merge(output, parts, resident)
    return output
