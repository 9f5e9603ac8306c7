"""The random numbers of token sampling, as a hash."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels import token_sampling

_STRIDE, _FIRST, _SECOND = (tl.constexpr(each % 2**64) for each in (token_sampling.STRIDE, *token_sampling.MULTIPLIERS))
_BELOW_ONE = tl.constexpr(token_sampling.BELOW_ONE)
_BLOCK = 1024


@triton.jit
def mixed(numbers: tl.tensor) -> tl.tensor:
    numbers += _STRIDE
    numbers = (numbers ^ (numbers >> 30)) * _FIRST
    numbers = (numbers ^ (numbers >> 27)) * _SECOND
    return numbers ^ (numbers >> 31)


@triton.jit
def waits_of(seed: tl.tensor, count: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    key = mixed(mixed(mixed(seed.to(tl.uint64)) + count.to(tl.uint64)))
    bits = mixed(key + tokens.to(tl.uint64) * _STRIDE)
    uniform = tl.minimum(((bits >> 1) | 1).to(tl.float32) * 2.0**-63, _BELOW_ONE)
    # The shortest waits decide how often a rare token wins, and 1 - uniform would round them away.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return tl.where(uniform < 0.04, series, -tl.log(1 - uniform))


@triton.jit(do_not_specialize=["places"])
def _waits(
    seeds: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    strides: tl.tuple,
    output: tl.tensor,
    places: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    line, entries = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sources = tokens + line // places * strides[0] + line % places * strides[1] + entries * strides[2]
    waits = waits_of(tl.load(seeds + line // places), tl.load(counts + line), tl.load(sources, entries < size, 0))
    tl.store(output + line * size + entries, waits, entries < size)


def waits(seeds: Tensor, counts: Tensor, tokens: Tensor) -> Tensor:
    (rows, places, size), output = tokens.shape, tokens.new_empty(tokens.shape, dtype=torch.float32)
    block = min(_BLOCK, triton.next_power_of_2(size))
    _waits[(rows * places, triton.cdiv(size, block))](
        seeds, counts.contiguous(), tokens, tokens.stride(), output, places, size, BLOCK=block
    )
    return output
