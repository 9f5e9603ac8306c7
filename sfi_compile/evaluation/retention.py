"""How much of each step's dense attention falls on what the last selection would read."""

from typing import Any

import torch
from torch import Tensor

from sfi_compile import Config
from sfi_compile.evaluation.readers import Readers
from sfi_compile.instruments import Attention, Step, kernels_for

STEPS = 128
_WORST_SHARE = 0.1


def held_attention(attention: Attention, step: Step) -> Tensor:
    """[H, G], for one row with no padding. Only tensor operations, so that a CUDA graph can replay it."""
    keys, heads, most_kept = attention.view.keys[0].float(), step.heads, step.policy.most_kept
    positions = torch.arange(keys.shape[1], device=keys.device)
    logits = attention.query[0, :, 0].float().unflatten(0, (len(keys), -1)) @ keys.mT * attention.scale
    if attention.cap is not None:
        logits = attention.cap * torch.tanh(logits / attention.cap)
    if attention.bias is not None:
        logits += attention.bias[0].expand(attention.query.shape[1], -1).reshape_as(logits)
    weights = logits.where(positions < step.batch.lengths[0], -torch.inf).softmax(-1)

    recent_start, kept = heads.recent_start[0, :, None], heads.kept[0].long()
    if step.policy.bits:
        recent_start = recent_start.where(step.slow[0, :, None] == 0, step.batch.lengths[0] - step.policy.recent)
    recent_start = recent_start * (recent_start > most_kept)  # all is read, and none is listed
    in_use = torch.arange(kept.shape[-1], device=keys.device) < recent_start.clamp(max=most_kept)
    # A sample may list a position more than once.
    listed = torch.zeros_like(weights[:, 0]).scatter_add_(-1, kept.clamp(max=len(positions) - 1), in_use.float())
    return (weights * ((listed > 0) | (positions >= recent_start))[:, None]).sum(-1)


def trace(readers: Readers, config: Config, tokens: list[int]) -> dict[str, list[float]]:
    """One value a step, but for the first. A dense slow step's is that of the selection before it."""
    by_layer: dict[int, tuple[Tensor, Tensor]] = {}

    def attend(attention: Attention, step: Step, *others: Any) -> Tensor:
        # A sample is drawn in this call, and a dense slow step's selection only after it.
        output, held = kernels_for(step.slow.device).attend(attention, step, *others), held_attention(attention, step)
        by_layer.setdefault(step.slow.data_ptr(), (torch.empty_like(held), step.slow))[0].copy_(held)
        return output

    series: dict[str, Any] = {"mean": [], "worst_tenth": [], "slow_share": []}
    with readers.sfi(config, attend) as reading:
        reading.step(tokens[0])
        for token in tokens[1:] if by_layer and config.max_interval > 1 else ():
            reading.step(token)
            held, slow = (torch.cat([each.flatten() for each in part]) for part in zip(*by_layer.values(), strict=True))
            worst = held.topk(max(round(_WORST_SHARE * len(held)), 1), largest=False).values
            for name, values in zip(series, (held, worst, slow), strict=True):
                series[name].append(values.float().mean().item())
    return series
