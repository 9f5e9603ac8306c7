"""How much of each step's dense attention falls on what the last selection would read."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sfi_compile.cli.evaluation.readers import Readers
from sfi_compile.config import Config
from sfi_compile.kernels import kernels_for
from sfi_compile.kernels.buffers import Attention, Heads, Policy, Rows

STEPS = 128
_WORST_SHARE = 0.1


def held_attention(attention: Attention, rows: Rows, heads: Heads, policy: Policy) -> Tensor:
    """[H, G], for one row with no padding. Only tensor operations, so that a CUDA graph can replay it."""
    keys = attention.keys[0].float()
    positions = torch.arange(keys.shape[1], device=keys.device)
    logits = attention.query[0, :, 0].float().unflatten(0, (len(keys), -1)) @ keys.mT * attention.scale
    if attention.cap is not None:
        logits = attention.cap * torch.tanh(logits / attention.cap)
    if attention.bias is not None:
        logits += attention.bias[0].expand(attention.query.shape[1], -1).reshape_as(logits)
    weights = logits.where(positions < rows.spans[0, 1], -torch.inf).softmax(-1)

    recent_start, kept = heads.recent_start[0, :, None, None], heads.kept[0, :, None].long()
    recent_start = recent_start * (recent_start > policy.sink + policy.selected)  # all is read, and none is listed
    in_use = torch.arange(kept.shape[-1], device=keys.device) < recent_start.clamp(max=policy.sink + policy.selected)
    on_kept = weights.gather(-1, kept.expand(-1, weights.shape[1], -1)) * in_use
    return on_kept.sum(-1) + (weights * (positions >= recent_start)).sum(-1)


def trace(readers: Readers, config: Config, tokens: list[int], device: torch.device) -> dict[str, list[float]]:
    """One value a step, taken before that step selects again. The first step has no selection, and is left out."""
    kernels = kernels_for(device)
    by_layer: dict[int, tuple[Tensor, Tensor]] = {}

    def attend(attention: Attention, output: Tensor, rows: Rows, heads: Heads, *others: Any) -> None:
        held = held_attention(attention, rows, heads, Policy.of(config))
        by_layer.setdefault(heads.slow.data_ptr(), (torch.empty_like(held), heads.slow))[0].copy_(held)
        kernels.attend(attention, output, rows, heads, *others)

    series: dict[str, Any] = {"mean": [], "worst_tenth": [], "slow_share": []}
    with readers.sfi(config, replace(kernels, attend=attend)) as reading:
        reading.step(tokens[0])
        for token in tokens[1:] if by_layer and config.max_interval > 1 else ():
            reading.step(token)
            held, slow = (torch.cat([each.flatten() for each in part]) for part in zip(*by_layer.values(), strict=True))
            worst = held.topk(max(round(_WORST_SHARE * len(held)), 1), largest=False).values
            for name, values in zip(series, (held, worst, slow), strict=True):
                series[name].append(values.float().mean().item())
    return series
