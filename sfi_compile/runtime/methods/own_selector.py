"""Runs a user's own selector in place of the paper's scores."""

import torch
from torch import Tensor

from sfi_compile.kernels.attention import Subset
from sfi_compile.kernels.common.step import BLOCK, Step
from sfi_compile.kernels.slow_fast import Ranking
from sfi_compile.selectors import CustomSelector, SlowStep


def own_scores(selector: CustomSelector, step: Step, subset: Subset, ranking: Ranking) -> None:
    """Fills `ranking.scores`. The selector sees every head at a fixed length, so that a CUDA graph can hold it."""
    slow = (step.selects != 0)[:, None].repeat(1, step.shape.heads)
    lengths, budget = step.batch.lengths[:, None, None], step.budget
    logical, starts = torch.arange(step.shape.capacity, device=slow.device), step.offsets.long() * BLOCK
    places = (starts[:, None] + logical).clamp(max=subset.size - 1)
    logits, key_norms = (each[..., places].movedim(-2, 0).contiguous() for each in (subset.logits, subset.key_norms))
    # Scratch of other heads and past the row's end is left over from other layers, or was never written.
    valid = logical < lengths
    written = valid & slow[:, :, None]
    scores = selector(
        SlowStep(
            logits=logits.where(written[:, :, None], 0).where(valid[:, :, None], -torch.inf),
            key_norms=key_norms.where(written, 0),
            candidates=(logical >= budget.sink) & (logical < lengths - budget.recent),
            slow=slow,
        )
    )
    if not isinstance(scores, Tensor) or scores.shape != key_norms.shape:
        got = list(scores.shape) if isinstance(scores, Tensor) else repr(scores)
        raise ValueError(f"The selector must return scores [B, H, N], here {list(key_norms.shape)}, not {got}.")
    places = torch.arange(subset.size, device=slow.device)
    rows = torch.searchsorted(step.offsets, places // BLOCK, right=True) - 1
    entries = (places - starts[rows] + budget.sink).clamp(max=len(logical) - 1)
    by_candidate = scores.to(slow.device)[rows, :, entries].T.float()
    ranking.scores.copy_(by_candidate.where(~by_candidate.isnan(), -torch.inf))
