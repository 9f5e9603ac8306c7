"""From a slow step's evidence to the slow heads' new selections."""

from collections.abc import Callable

import torch
from torch import Tensor

from sfi_compile.config import Config
from sfi_compile.kernels import Kernels
from sfi_compile.kernels.step import BLOCK, Evidence, Ranking, Step
from sfi_compile.selectors import NAMED_SELECTORS, CustomSelector, PaperSelector, Selector, SlowStep


def selector_of(config: Config) -> Selector:
    return NAMED_SELECTORS[config.selector] if isinstance(config.selector, str) else config.selector


def select_anew(kernels: Kernels, selector: Selector, step: Step, evidence: Evidence, ranking: Ranking) -> None:
    score: Callable[..., None] = _custom_scores
    if not callable(selector):
        score = kernels.paper_scores if isinstance(selector, PaperSelector) else kernels.lookahead_scores
    score(selector, step, evidence, ranking)
    (kernels.draw if step.policy.samples else kernels.top_k)(step, ranking)


def rows_of(blocks: Tensor, offsets: Tensor) -> Tensor:
    """The row whose part of the scratch each of these blocks is in."""
    return torch.searchsorted(offsets, blocks, right=True) - 1


def _custom_scores(selector: CustomSelector, step: Step, evidence: Evidence, ranking: Ranking) -> None:
    """A user's selector sees every head at a fixed length, so that a CUDA graph can hold it."""
    slow, lengths, policy = step.slow != 0, step.batch.lengths[:, None, None], step.policy
    assert evidence.key_norms is not None
    ranks, starts = torch.arange(ranking.capacity, device=slow.device), step.offsets.long() * BLOCK
    places = (starts[:, None] + ranks).clamp(max=evidence.size - 1)
    logits, key_norms = (
        each[..., places].movedim(-2, 0).contiguous() for each in (evidence.logits, evidence.key_norms)
    )
    # Scratch of other heads and past the row's end is left over from other layers, or was never written.
    valid = ranks < lengths
    written = valid & slow[:, :, None]
    scores = selector(
        SlowStep(
            logits=logits.where(written[:, :, None], 0).where(valid[:, :, None], -torch.inf),
            key_norms=key_norms.where(written, 0),
            candidates=(ranks >= policy.sink) & (ranks < lengths - policy.recent),
            slow=slow,
        )
    )
    if not isinstance(scores, Tensor) or scores.shape != key_norms.shape:
        got = list(scores.shape) if isinstance(scores, Tensor) else repr(scores)
        raise ValueError(f"The selector must return scores [B, H, N], here {list(key_norms.shape)}, not {got}.")
    places = torch.arange(evidence.size, device=slow.device)
    rows = rows_of(places // BLOCK, step.offsets)
    by_candidate = scores.to(slow.device)[
        rows, :, (places - starts[rows] + policy.sink).clamp(max=len(ranks) - 1)
    ].T.float()
    ranking.scores.copy_(by_candidate.where(~by_candidate.isnan(), -torch.inf))
