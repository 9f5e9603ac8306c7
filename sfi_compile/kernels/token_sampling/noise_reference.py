import torch
from torch import Tensor

from sfi_compile.kernels.token_sampling import BELOW_ONE, MULTIPLIERS, STRIDE


def waits(seeds: Tensor, counts: Tensor, tokens: Tensor) -> Tensor:
    """An exponential variate for each of `tokens` [B, N, K], by `seeds` [B] and `counts` [B, N]."""
    keys = mixed(mixed(mixed(seeds)[:, None] + counts))
    uniform = (_shifted(mixed(keys[..., None] + tokens * STRIDE), 1) | 1).float() * 2.0**-63
    return -torch.log1p(-uniform.clamp(max=BELOW_ONE))


def mixed(numbers: Tensor) -> Tensor:
    """A hash from int64 to int64."""
    numbers = numbers + STRIDE
    numbers = (numbers ^ _shifted(numbers, 30)) * MULTIPLIERS[0]
    numbers = (numbers ^ _shifted(numbers, 27)) * MULTIPLIERS[1]
    return numbers ^ _shifted(numbers, 31)


def _shifted(numbers: Tensor, bits: int) -> Tensor:
    """The bits, shifted right as if they were unsigned."""
    return (numbers >> bits) & (2 ** (64 - bits) - 1)
