"""Which drafted tokens stand, and the dense model's token after them. W is one more than the longest draft."""

import torch
from torch import Tensor

from sfi_compile.decode.sampling import Sampler

_LUCK, _CORRECTION = 1, 2  # streams of random numbers, beside that of the drafts


def accept_by_rejection(
    dense: Tensor, drafted: Tensor, drafts: Tensor, counts: Tensor, made: Tensor, sampler: Sampler
) -> tuple[Tensor, Tensor]:
    """From the dense chances [B, W, V], and those that each draft was drawn with, [B, W - 1, V]: [B, 1] and [B, 1].

    A row has `counts` [B] of the `drafts` [B, W - 1], after `made` [B, 1] new tokens.
    """
    wanted, offered = (chances.gather(2, drafts[..., None])[..., 0] for chances in (dense, drafted))
    places = made + torch.arange(drafts.shape[1], device=drafts.device)
    luck = (-sampler.waits(places, drafts[..., None], _LUCK)[..., 0]).expm1().neg()
    accepted = count_leading(luck * offered < wanted, counts)
    rows, at = torch.arange(len(drafts), device=drafts.device), accepted[:, 0]
    rejected = drafted[rows, at.clamp(max=drafts.shape[1] - 1)] * (at < counts)[:, None]
    return accepted, sampler.draw(corrected(dense[rows, at], rejected)[:, None], made + accepted, stream=_CORRECTION)


def corrected(dense: Tensor, rejected: Tensor) -> Tensor:
    """What accepted drafts fall short of the dense chances by, which the token after a rejection makes up for."""
    shortfall = (dense - rejected).clamp(min=0)
    # Only rounding can reject a draft that falls short nowhere.
    return shortfall.where(shortfall.sum(1, keepdim=True) > 0, dense)


def count_leading(agrees: Tensor, counts: Tensor) -> Tensor:
    return agrees.cumprod(1).sum(1, keepdim=True).minimum(counts[:, None])
