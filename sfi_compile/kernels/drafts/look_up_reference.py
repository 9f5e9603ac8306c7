import torch
from torch import Tensor

from sfi_compile.kernels.drafts import LONGEST_MATCH


def look_up(text: Tensor, lengths: Tensor) -> Tensor:
    """For each row, the longest and then latest earlier match of its last tokens, or 0.

    That is its number of tokens, times 2³², plus the place of the token that followed it.
    """
    sources, ends = torch.arange(max(int(lengths.max()), 1), device=text.device), lengths.long()[:, None]
    goes_on, matched = sources < ends, torch.zeros_like(text[:, : len(sources)])
    for back in range(1, LONGEST_MATCH + 1):
        wanted = text.gather(1, (ends - back).clamp(min=0))
        goes_on &= (sources >= back) & (text[:, : len(sources)].roll(back, 1) == wanted)
        if not goes_on.any():
            break
        matched += goes_on
    return ((matched << 32 | sources) * (matched > 0)).amax(1)
