"""Three launches, none of which sorts the vocabulary.

Tokens are dealt out to groups. The k-th highest of the groups' maxima is at most the k-th highest logit, so the tokens
that reach it are listed, which are usually few more than k. One program then sorts those, cuts and draws.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels.common.overlap import await_inputs, overlap_arguments, release_next
from sfi_compile.kernels.token_sampling import LONGEST_SHORTLIST, Cuts
from sfi_compile.kernels.token_sampling.noise import waits_of

_GROUPS = tl.constexpr(LONGEST_SHORTLIST)
_RUN = tl.constexpr(16)  # neighbouring tokens that go to one group
_NOTHING = tl.constexpr(-(2**63))


class _Lines(NamedTuple):
    """One for each row and place."""

    logits: Tensor
    maxima: Tensor  # [lines, _GROUPS]
    listed: Tensor  # [lines, vocabulary]
    lengths: Tensor  # [lines], of those lists
    vocabulary: int
    RUNS: tl.constexpr  # of a group


@triton.jit
def _logits_at(lines: _Lines, tokens: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The logits there. NaN counts as infinite, so it comes first and spoils the chances."""
    sources = lines.logits + tl.program_id(0).to(tl.int64) * lines.vocabulary + tokens
    logits = tl.load(sources, live, float("-inf")).to(tl.float32)
    return tl.where(logits == logits, logits, float("inf"))


@triton.jit
def _my_group(lines: _Lines) -> tl.tuple:
    places = tl.arange(0, lines.RUNS * _RUN)
    tokens = (places // _RUN * _GROUPS + tl.program_id(1)) * _RUN + places % _RUN
    return tokens, _logits_at(lines, tokens, tokens < lines.vocabulary)


@triton.jit
def _find_maxima(lines: _Lines, OVERLAP: tl.constexpr) -> None:
    await_inputs(OVERLAP)
    release_next(OVERLAP)
    tl.store(lines.maxima + tl.program_id(0) * _GROUPS + tl.program_id(1), tl.max(_my_group(lines)[1]))
    tl.store(lines.lengths + tl.program_id(0), 0, tl.program_id(1) == 0)


@triton.jit(do_not_specialize=["places"])
def _list_best(lines: _Lines, cuts: Cuts, places: tl.tensor, OVERLAP: tl.constexpr) -> None:
    await_inputs(OVERLAP)
    release_next(OVERLAP)
    line, groups = tl.program_id(0).to(tl.int64), tl.arange(0, _GROUPS)
    maxima, last = tl.load(lines.maxima + line * _GROUPS + groups), tl.load(cuts.last_of_top_k + line // places)
    if tl.sum((maxima > tl.load(lines.maxima + line * _GROUPS + tl.program_id(1))).to(tl.int32)) <= last:
        tokens, logits = _my_group(lines)
        least = tl.min(tl.where(groups <= last, tl.sort(maxima, descending=True), float("inf")))
        is_listed = ((logits >= least) & (logits > float("-inf"))).to(tl.int32)
        first = tl.atomic_add(lines.lengths + line, tl.sum(is_listed), sem="relaxed")
        tl.store(lines.listed + line * lines.vocabulary + first + tl.cumsum(is_listed) - 1, tokens, is_listed != 0)


@triton.jit
def in_order(bits: tl.tensor) -> tl.tensor:
    """Converts between a float's bits and an integer that sorts as it does, either way."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit(do_not_specialize=["places"])
def _draw_token(
    lines: _Lines,
    cuts: Cuts,
    seeds: tl.tensor,
    counts: tl.tensor,
    chosen: tl.tensor,
    had_chance: tl.tensor,
    places: tl.tensor,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    line, entries = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    row, count, best = line // places, tl.load(lines.lengths + line), tl.full([WIDTH], _NOTHING, tl.int64)
    for start in range(0, count, WIDTH):
        live = start + entries < count
        listed = tl.load(lines.listed + line * lines.vocabulary + start + entries, live, 0)
        keys = in_order(_logits_at(lines, listed, live).to(tl.int32, bitcast=True)).to(tl.int64) << 32
        # Of a rising and a falling sequence, the larger of each pair are the best half.
        best = tl.maximum(
            tl.sort(best), tl.sort(tl.where(live, keys + (0x7FFFFFFF - listed), _NOTHING), descending=True)
        )
    best = tl.sort(best, descending=True)
    tokens = tl.where(entries < count, 0x7FFFFFFF - best.to(tl.int32), 0)
    logits = tl.where(entries < count, in_order((best >> 32).to(tl.int32)).to(tl.float32, bitcast=True), float("-inf"))

    least = tl.min(tl.where(entries <= tl.load(cuts.last_of_top_k + row), logits, float("inf")))
    logits = tl.where(logits < least, float("-inf"), logits / tl.load(cuts.temperature + row))
    weights = tl.exp(logits - tl.max(logits))
    total = tl.sum(weights)
    chances = weights / total
    is_cut = (entries > 0) & (tl.cumsum(chances) - chances >= tl.load(cuts.top_p + row))
    chances = tl.where(is_cut | (weights < tl.load(cuts.min_p + row)) | (chances != chances), 0.0, chances)
    winner = tl.argmax(chances / waits_of(tl.load(seeds + row), tl.load(counts + line), tokens), 0)
    tl.store(chosen + line, tl.sum(tl.where(entries == winner, tokens, 0)))
    tl.store(had_chance + line, total > 0)


def sample(logits: Tensor, cuts: Cuts, width: int, seeds: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    (rows, places, vocabulary), overlap = logits.shape, overlap_arguments(logits.device)
    count, runs = rows * places, triton.next_power_of_2(triton.cdiv(vocabulary, _GROUPS.value * _RUN.value))
    maxima = logits.new_empty(count, _GROUPS.value, dtype=torch.float32)
    listed, listed_count = (logits.new_empty(size, dtype=torch.int32) for size in ((count, vocabulary), count))
    lines = _Lines(logits.contiguous(), maxima, listed, listed_count, vocabulary, tl.constexpr(runs))
    chosen, had_chance = (logits.new_empty(rows, places, dtype=dtype) for dtype in (torch.int64, torch.bool))
    counts = counts.contiguous()
    _find_maxima[count, _GROUPS.value](lines, **overlap)
    _list_best[count, _GROUPS.value](lines, cuts, places, **overlap)
    _draw_token[(count,)](
        lines, cuts, seeds, counts, chosen, had_chance, places, WIDTH=triton.next_power_of_2(width), **overlap
    )
    return chosen, had_chance
