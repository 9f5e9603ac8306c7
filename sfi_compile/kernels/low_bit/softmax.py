"""The online softmax over codes. The queries are rotated in place of the keys, and the sums stay rotated."""

from typing import NamedTuple

import triton
import triton.language as tl

from sfi_compile.kernels.attention import LOWEST_LOGIT
from sfi_compile.kernels.attention.softmax import Query, absorb, capped
from sfi_compile.kernels.low_bit.addressing import (
    Coded,
    Head,
    hadamard,
    key_factors,
    key_levels,
    locate_centre,
    locate_codes,
    scales_at,
    value_levels,
)

_LOWEST_LOGIT, _LEAST = tl.constexpr(LOWEST_LOGIT), tl.constexpr(2.0**-126)


class Rotated(NamedTuple):
    """A head's queries."""

    plain: tl.tensor  # [lines, SIZE_D], in float32, with the logits' scale
    lines: tl.tensor  # those, balanced and rotated, over their units
    units: tl.tensor  # [lines, 1]


@triton.jit
def rotated_queries(query: Query, coded: Coded, head: Head, q: tl.tensor) -> Rotated:
    plain = q.to(tl.float32) * query.scale
    lines = hadamard(plain * key_factors(coded, head))
    units = tl.maximum(tl.max(tl.abs(lines), 1), _LEAST)[:, None]
    return Rotated(plain, (lines / units).to(tl.float16 if coded.PTX else tl.float32), units)


@triton.jit
def coded_logits(coded: Coded, head: Head, q: Rotated, where: tl.tuple, scales: tl.tensor) -> tl.tensor:
    """The logits [lines, positions], less those of the centres."""
    products = tl.dot(q.lines, tl.trans(key_levels(coded, head, where)), input_precision="ieee")
    return products * q.units * scales[None, :]


@triton.jit
def absorb_codes(
    softmax: tl.tuple,
    query: Query,
    coded: Coded,
    head: Head,
    q: Rotated,
    where: tl.tuple,
    live: tl.tensor,
    terms: tl.tuple,
) -> tl.tuple:
    """The softmax after one more tile. `terms` are the centres' logits, and what is added after the cap."""
    key_scales, value_scales = scales_at(coded, head, where, live)
    logits = capped(query, coded_logits(coded, head, q, where, key_scales) + terms[0]) + terms[1]
    # Not -inf, since a tile may hold nothing but edges. The weights take the scales, so they need bfloat16's range.
    logits, v = tl.where(live[None, :], logits, _LOWEST_LOGIT), value_levels(coded, head, where, tl.bfloat16)
    return absorb(softmax[0], softmax[1], softmax[2], logits, v, value_scales)


@triton.jit
def absorb_run(
    softmax: tl.tuple,
    query: Query,
    coded: Coded,
    head: Head,
    q: Rotated,
    first: tl.tensor,
    live: tl.tensor,
    added: tl.tensor,
) -> tl.tuple:
    """The softmax after a tile of adjacent positions, which lie in one block that has been begun."""
    page, place = locate_codes(coded, head, first)
    centre = tl.load(locate_centre(coded, head, (page, place)) + tl.arange(0, coded.SIZE_D)).to(tl.float32)
    centres = tl.sum(q.plain * centre[None, :], 1)[:, None]
    where = page, place + tl.arange(0, live.shape[0])
    return absorb_codes(softmax, query, coded, head, q, where, live, (centres, added))
