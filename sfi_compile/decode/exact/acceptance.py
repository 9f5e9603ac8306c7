"""Which drafted tokens stand, and the dense model's token after them. W is one more than the longest draft."""

import torch
from torch import Tensor

from sfi_compile.decode.sampling import Sampler


def accept_greedily(logits: Tensor, drafts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """From the dense `logits` [B, W, V] and each row's first `counts` of `drafts` [B, W - 1]: [B, 1] and [B, 1]."""
    best = logits.argmax(2)
    accepted = _count_leading(best[:, :-1] == drafts, counts)
    return accepted, best.gather(1, accepted)


def accept_by_rejection(
    dense: Tensor, drafted: Tensor, drafts: Tensor, counts: Tensor, sampler: Sampler
) -> tuple[Tensor, Tensor]:
    """The same from the dense model's chances [B, W, V], and those that each draft was drawn with, [B, W - 1, V]."""
    wanted, offered = (chances.gather(2, drafts[..., None])[..., 0] for chances in (dense, drafted))
    luck = torch.rand(drafts.shape, device=drafts.device, generator=sampler.generator)
    accepted = _count_leading(luck * offered < wanted, counts)
    rows, at = torch.arange(len(drafts), device=drafts.device), accepted[:, 0]
    rejected = drafted[rows, at.clamp(max=drafts.shape[1] - 1)] * (at < counts)[:, None]
    return accepted, sampler.draw(corrected(dense[rows, at], rejected))


def corrected(dense: Tensor, rejected: Tensor) -> Tensor:
    """What accepted drafts fall short of the dense chances by, which the token after a rejection makes up for."""
    shortfall = (dense - rejected).clamp(min=0)
    # Only rounding can reject a draft that falls short nowhere.
    return shortfall.where(shortfall.sum(1, keepdim=True) > 0, dense)


def _count_leading(agrees: Tensor, counts: Tensor) -> Tensor:
    return agrees.cumprod(1).sum(1, keepdim=True).minimum(counts[:, None])
