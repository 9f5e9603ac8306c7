import torch
from torch import Tensor

from sfi_compile.kernels.token_sampling import Cuts
from sfi_compile.kernels.token_sampling.noise_reference import waits


def sample(logits: Tensor, cuts: Cuts, width: int, seeds: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens [B, N] drawn among the `width` best, and whether each had a chance. The rest is as for `waits`."""
    chances, candidates = shortlist(logits, cuts, width)
    assert candidates is not None
    winners, had_chance = race(chances, waits(seeds, counts, candidates))
    return candidates.gather(2, winners[..., None])[..., 0], had_chance


def shortlist(logits: Tensor, cuts: Cuts, width: int) -> tuple[Tensor, Tensor | None]:
    """Chances that need not sum to 1, and their tokens. With a `width` of 0 they cover the vocabulary in order."""
    candidates = None
    if width:
        logits, candidates = logits.topk(width) if width < logits.shape[2] else logits.sort(descending=True)
        least = logits.gather(2, cuts.last_of_top_k.expand(-1, logits.shape[1], -1))
        logits.masked_fill_(logits < least, -torch.inf)
    chances = (logits / cuts.temperature).float().softmax(2)
    if width:
        chances[..., 1:].masked_fill_(chances.cumsum(2)[..., :-1] >= cuts.top_p, 0)
    best = chances[..., :1] if width else chances.amax(2, keepdim=True)
    return chances.masked_fill_(chances < cuts.min_p * best, 0), candidates


def race(chances: Tensor, waits: Tensor) -> tuple[Tensor, Tensor]:
    """The places that win an exponential race, and whether each had a chance."""
    winners = (chances / waits).argmax(2, keepdim=True)
    return winners[..., 0], chances.gather(2, winners)[..., 0] > 0
