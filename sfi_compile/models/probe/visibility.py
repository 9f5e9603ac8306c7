"""Whether an attention mask shows each token what its layer's type calls for, and nothing else."""

import torch
from torch import Tensor

from sfi_compile.models.probe.spec import Store
from sfi_compile.models.refusals import Unsupported

_HIDDEN = -500  # a logit that is this far below the others gets no weight


def seen_in(mask: Tensor) -> Tensor:
    """The positions that a mask shows. It holds bools, or what is added to the logits."""
    if not mask.is_floating_point():
        return mask
    if ((mask != 0) & ~(mask < _HIDDEN)).any():
        raise Unsupported("its attention has a position bias")
    return mask == 0


def check_mask(mask: Tensor, store: Store, tokens: int, positions: int) -> None:
    """Checks the mask of the last `tokens` of so many `positions`."""
    keys = torch.arange(positions, device=mask.device)
    queries = keys[-tokens:, None]
    if (
        mask.shape[-1] != positions
        or (seen_in(mask) != ((keys <= queries) & (keys >= store.oldest_seen(queries)))).any()
    ):
        raise Unsupported("its attention mask is not the one that its layer's type calls for")
