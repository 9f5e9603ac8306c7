import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_compile.kernels.checksum import LINE, in_words, multipliers
from sfi_compile.kernels.token_sampling import STRIDE
from sfi_compile.kernels.token_sampling.noise_reference import mixed

_WORDS_AT_A_TIME = 64 * LINE  # so that their wide copy stays in the processor's cache


def checksums(tensors: list[Tensor]) -> Tensor:
    """An int64 for each tensor. They are on one device, and none is empty."""
    factors, results = multipliers(tensors[0].device).long(), []
    for tensor in tensors:
        parts = list(in_words(tensor).detach().view(-1).view(torch.int32).split(_WORDS_AT_A_TIME))
        parts[-1] = F.pad(parts[-1], (0, -len(parts[-1]) % LINE))
        sums = torch.cat([part.view(-1, LINE).long().mul_(factors).sum(1) for part in parts])
        results.append(mixed(sums + torch.arange(len(sums), device=sums.device) * STRIDE).sum())
    return torch.stack(results)
