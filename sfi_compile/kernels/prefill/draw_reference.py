import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_compile.kernels.attention import LOWEST_LOGIT
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.prefill import Chunks, Sample
from sfi_compile.kernels.prefill.addressing_reference import hashed, slots_of
from sfi_compile.kernels.prefill.constants import (
    CERTAIN_BITS,
    FADE,
    GAIN_STEP,
    GRANULE,
    LEAST_GAIN,
    LEAST_WEIGHT,
    LEVELS,
    REACH,
)

_CERTAIN = 1 << CERTAIN_BITS


def draw_keys(shares: Tensor, view: KVView, chunks: Chunks, sink: int, limit: float, skipped: Tensor) -> Sample:
    """The sample for the probes' `shares`. The products that it spares are added to `skipped`."""
    heads, sampled, _, room = shares.shape
    positions = shares.new_zeros(heads, sampled, room, dtype=torch.int64)
    log_weights = torch.full_like(positions, LOWEST_LOGIT, dtype=torch.float32)
    counts = positions.new_zeros(heads, sampled, dtype=torch.int32)
    for chunk in filter(chunks.far, range(sampled)):
        own, far = chunks.queries(chunk), chunks.far(chunk)
        chances = _chances(shares[:, chunk, :, :far].float(), limit)
        chances[:, :sink] = _CERTAIN
        ends = chances.cumsum(1) + hashed(chances.new_tensor(chunks.start + own.start), chunks.layer, 1023) % _CERTAIN
        head, drawn = (ends // _CERTAIN > (ends - chances) // _CERTAIN).nonzero().T
        places = ends[head, drawn] // _CERTAIN - 1
        positions[head, chunk, places] = drawn
        log_weights[head, chunk, places] = CERTAIN_BITS - chances[head, drawn].float().log2()
        counts[:, chunk] = ends[:, -1] // _CERTAIN
        skipped += (far - counts[:, chunk]).sum() * len(own)
    return Sample(slots_of(view, chunks.row, positions).int(), log_weights, counts)


def _chances(shares: Tensor, limit: float) -> Tensor:
    """The far keys' chances [H, far] as whole numbers, from the halves' shares [H, 2, far]."""
    granules = F.max_pool1d(F.pad(shares, (0, -shares.shape[2] % GRANULE)), GRANULE)
    around = F.max_pool1d(granules, 2 * REACH + 1, 1, REACH).repeat_interleave(GRANULE, 2)[..., : shares.shape[2]]
    weights = shares.maximum(around * FADE).clamp_(min=LEAST_WEIGHT)
    both = weights.square().mean(1).sqrt().bfloat16().float()
    chances = (both * _gains(shares.square().flip(1), weights, limit)).nan_to_num(1).clamp_(max=1)
    return chances.mul_(_CERTAIN).ceil_().long().clamp_(min=1)


def _gains(unseen: Tensor, weights: Tensor, limit: float) -> Tensor:
    """The least gains [H, 1] at which each half's weights leave the other half a variance under the limit."""
    gains = 2.0 ** (LEAST_GAIN + GAIN_STEP * torch.arange(LEVELS, device=weights.device, dtype=torch.float32))
    variances = torch.stack([(unseen * (1 / (weights * gain) - 1).clamp_(min=0)).sum(2).mean(1) for gain in gains], 1)
    level = (~(variances < limit)).sum(1, keepdim=True).clamp_(max=LEVELS - 1)
    under, over = variances.gather(1, level), F.pad(variances, (1, 0)).gather(1, level)
    # The variance is convex in 1 / gain, so a straight line between two levels errs on the safe side.
    part = ((limit - under) / (over - under)).where(over > limit, 0)
    return gains[level] / (1 + part * (2**GAIN_STEP - 1))
