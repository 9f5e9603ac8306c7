"""One launch serves all tensors, which it finds by their addresses. A program takes some lines of one."""

import itertools

import torch
import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels import token_sampling
from sfi_compile.kernels.checksum import LINE, in_words, multipliers
from sfi_compile.kernels.token_sampling.noise import mixed

_LINE, _STRIDE = tl.constexpr(LINE), tl.constexpr(token_sampling.STRIDE % 2**64)
_LINES = tl.constexpr(32)  # of a program


@triton.jit(do_not_specialize=["count"])
def _checksums(table: tl.tensor, factors: tl.tensor, output: tl.tensor, count: tl.tensor) -> None:
    """All checksums in one launch. `table` [count, 3] has each tensor's first program, its address and its words."""
    own, beyond = count * 0, count
    while beyond - own > 1:
        middle = (own + beyond) // 2
        is_reached = tl.load(table + 3 * middle) <= tl.program_id(0)
        own, beyond = tl.where(is_reached, middle, own), tl.where(is_reached, beyond, middle)
    first, words = (tl.program_id(0) - tl.load(table + 3 * own)) * _LINES, tl.load(table + 3 * own + 2)
    data = tl.multiple_of(tl.load(table + 3 * own + 1).to(factors.dtype), 16)
    places, total = tl.arange(0, _LINE), tl.zeros([], tl.uint64)
    wide = tl.load(factors + places).to(tl.int64)
    for line in range(first, tl.minimum(first + _LINES, tl.cdiv(words, _LINE))):
        sources, left = data + line * _LINE + places, words - line * _LINE
        # Without a mask, loads are wide.
        loaded = tl.load(sources) if left >= _LINE else tl.load(sources, places < left, 0)
        total += mixed(tl.sum(loaded.to(tl.int64) * wide).to(tl.uint64) + tl.cast(line, tl.uint64) * _STRIDE)
    tl.atomic_add(output + own, total.to(tl.int64), sem="relaxed")


def checksums(tensors: list[Tensor]) -> Tensor:
    tensors, device = [in_words(each) for each in tensors], tensors[0].device
    words = [each.nbytes // 4 for each in tensors]
    firsts = [0, *itertools.accumulate(-(-count // (LINE * _LINES.value)) for count in words)]
    table = torch.tensor([*zip(firsts, map(Tensor.data_ptr, tensors), words, strict=False)], device=device)
    output = table.new_zeros(len(tensors))
    _checksums[(firsts[-1],)](table, multipliers(device), output, len(tensors), num_warps=4)
    return output
