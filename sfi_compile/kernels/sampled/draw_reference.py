import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_compile.kernels.attention import LOWEST_LOGIT
from sfi_compile.kernels.sampled import SampledStep, constants
from sfi_compile.kernels.sampled.constants import CERTAIN, GRANULE


def draw(step: SampledStep, row: int) -> tuple[Tensor, Tensor]:
    """A fast row's drawn logical positions and their log weights, both [H, draws], which the scratch also gets.

    A place that no draw fills has position 0, and no weight. Where `tolerance` leaves it so, it counts as not read.
    """
    scratch, stop, most = step.scratch, step.candidates(row).stop, constants.most_factor(step.budget.tolerance)
    strata = constants.strata_for(stop, step.budget.selected, step.most_draws)
    count = constants.draws_for(stop, step.budget.selected)
    halves = F.pad(step.part_of(scratch.weights, row)[:, :stop].int(), (0, -stop % (strata * GRANULE)))
    weights = (halves << 16).view(torch.float32).unflatten(1, (-1, strata, GRANULE)).transpose(1, 2).flatten(2)
    stratum = torch.arange(strata, device=weights.device)[:, None]
    draws = count // strata + (stratum < count % strata)
    factors = _factors(weights, draws, constants.draw_bound(step.most_draws))
    chances = (weights * factors.clamp(max=most)).clamp_(max=1).mul_(CERTAIN).ceil_().long()
    ends = chances.cumsum(2) + stratum.new_tensor([[_start(stop + step.budget.recent, each)] for each in range(strata)])
    # Each draw is the entry at which the running sum passes another whole number.
    numbers = torch.arange(1, -(-count // strata) + 1, device=weights.device)
    entries = torch.searchsorted(ends, (numbers * CERTAIN).expand(len(ends), strata, -1).contiguous())
    is_spare, is_place = entries == ends.shape[2], numbers <= draws
    logical = (entries // GRANULE * strata + stratum) * GRANULE + entries % GRANULE
    log_weights = (CERTAIN / chances.gather(2, entries.masked_fill(is_spare, 0))).log_()
    scratch.drawn[row, :, :count] = logical.masked_fill_(is_spare, 0)[:, is_place]
    scratch.log_weights[row, :, :count] = log_weights.masked_fill_(is_spare, LOWEST_LOGIT)[:, is_place]
    scratch.reads.sub_((is_spare & is_place & (numbers > 1) & (factors > most)).sum())
    return scratch.drawn[row, :, :count], scratch.log_weights[row, :, :count]


def _factors(weights: Tensor, draws: Tensor, bound: int) -> Tensor:
    """The factors, with which a chance is min(1, weight · factor). Each round hands on what certain ones leave."""
    budget, units = (draws - constants.SLACK).clamp(min=0), constants.LEVELLING_RANGE // bound**2
    factor = budget / weights.sum(-1, keepdim=True).clamp(min=constants.WEIGHT_FLOOR)
    for _ in range(constants.LEVELLING_ROUNDS):
        chances = (weights * factor).unflatten(-1, (-1, constants.PER_THREAD))
        sums = chances.masked_fill_(chances >= 1, 2 * bound).sum(-1)
        both = (sums * units).ceil().long().sum(-1, keepdim=True)
        unit = 2 * bound * units
        certain, rest = both // unit, both % unit
        left = (budget - certain).clamp(min=0)
        factor = (factor * (left * units / rest.clamp(min=1))).clamp(max=1 / constants.WEIGHT_FLOOR)
    return factor


def _start(length: int, stratum: int) -> int:
    """A hash, uniform below CERTAIN. Heads share it, since their numbers depend on how a model is split up."""
    mixed = 0
    for part in (length, stratum):
        mixed ^= part
        for mixer in constants.MIXERS:
            mixed = mixed * mixer % 2**32
            mixed ^= mixed >> 15
    return mixed % CERTAIN
