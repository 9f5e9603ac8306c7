"""Finds where each row's last tokens occurred before. A program compares them with a run of its text."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels.drafts import LONGEST_MATCH

_RUN, _LONGEST = tl.constexpr(1024), tl.constexpr(LONGEST_MATCH)


@triton.jit
def _look_up(text: tl.tensor, stride: tl.tensor, lengths: tl.tensor, matches: tl.tensor) -> None:
    row, sources = tl.program_id(0), tl.program_id(1) * _RUN + tl.arange(0, _RUN)
    text, length = text + row.to(tl.int64) * stride, tl.load(lengths + row)
    goes_on, matched, back = sources < length, tl.zeros([_RUN], tl.int32), 1
    # Most runs have no match left after a token or two.
    while (back <= _LONGEST) & (tl.max(goes_on.to(tl.int32)) != 0):
        goes_on &= sources >= back
        goes_on &= tl.load(text + sources - back, goes_on, -1) == tl.load(text + length - back, length >= back, -1)
        matched += goes_on.to(tl.int32)
        back += 1
    best = tl.max(tl.where(matched > 0, matched.to(tl.int64) << 32 | sources, 0))
    tl.store(matches + row * tl.num_programs(1) + tl.program_id(1), best)


def look_up(text: Tensor, lengths: Tensor) -> Tensor:
    matches = text.new_empty(len(text), triton.cdiv(text.shape[1], _RUN.value), dtype=torch.int64)
    _look_up[tuple(matches.shape)](text, text.stride(0), lengths, matches)
    return matches.amax(1)
