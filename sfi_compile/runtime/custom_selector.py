"""Runs a user's own selector. It sees every head at a fixed length, so that a CUDA graph can hold it."""

import torch
from torch import Tensor

from sfi_compile.kernels.buffers import Evidence, Heads, Policy, Ranking, Rows
from sfi_compile.selectors import CustomSelector, SlowStep


def custom_scores(
    selector: CustomSelector, evidence: Evidence, rows: Rows, heads: Heads, ranking: Ranking, policy: Policy
) -> None:
    slow = heads.slow != 0
    # On a GPU, asking would wait for the device.
    if slow.is_cpu and not slow.any():
        return
    assert evidence.key_norms is not None
    ranks = torch.arange(ranking.scores.shape[-1], device=slow.device)
    counts = rows.spans[:, 1, None, None]
    valid = ranks < counts
    # Scratch of other heads and past the row's end is left over from other layers, or was never written.
    written = valid & slow[:, :, None]
    step = SlowStep(
        logits=evidence.logits.where(written[:, :, None], 0).where(valid[:, :, None], -torch.inf),
        key_norms=evidence.key_norms.where(written, 0),
        candidates=(ranks >= policy.sink) & (ranks < counts - policy.recent),
        slow=slow,
    )
    scores = selector(step)
    if not isinstance(scores, Tensor) or scores.shape != ranking.scores.shape:
        got = list(scores.shape) if isinstance(scores, Tensor) else repr(scores)
        raise ValueError(f"The selector must return scores [B, H, N], here {list(ranking.scores.shape)}, not {got}.")
    by_candidate = scores[..., policy.sink :].float()
    ranking.scores[..., : by_candidate.shape[-1]] = by_candidate.where(~by_candidate.isnan(), -torch.inf)
