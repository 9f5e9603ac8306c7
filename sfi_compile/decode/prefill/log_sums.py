"""Attention that also gives each query's log-sum-exp, by which two parts of it can be merged."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_compile.kernels.common.step import round_up
from sfi_compile.torch_private.tensors import fused_attention_with_log_sums

_ALIGNMENT = 8  # of the head sizes that torch's GPU kernels take
_MOST_SCORES = 2**26  # at a time, where no kernel does


def attention_with_log_sums(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    is_causal: bool,
    scale: float | None,
    mask: Tensor | None = None,
    cap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """SDPA, and log-sums [B, H, T]."""
    scale, value_size = query.shape[3] ** -0.5 if scale is None else scale, values.shape[3]
    size = round_up(max(query.shape[3], value_size), 1 if query.is_cpu else _ALIGNMENT)
    query, keys, values = (
        each if each.shape[3] == size else F.pad(each, (0, size - each.shape[3])) for each in (query, keys, values)
    )
    fused = None if cap else fused_attention_with_log_sums(query, keys, values, is_causal, scale, mask)
    output, log_sums = fused or _spelled_out(query, keys, values, is_causal, scale, mask, cap)
    return output[..., :value_size], log_sums


def _spelled_out(
    query: Tensor, keys: Tensor, values: Tensor, is_causal: bool, scale: float, mask: Tensor | None, cap: float | None
) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    keys, values, outputs, log_sums = keys.to(wide), values.to(wide), [], []
    positions = torch.arange(keys.shape[2], device=keys.device)
    step = max(1, _MOST_SCORES // keys.shape[:3].numel())
    with torch.autocast(query.device.type, enabled=False):
        for start in range(0, query.shape[2], step):
            scores = query[:, :, start : start + step].to(wide) @ keys.mT * scale
            if cap:
                scores.div_(cap).tanh_().mul_(cap)
            if mask is not None:
                scores += mask[start : start + step]
            if is_causal:
                scores.masked_fill_(positions > positions[start : start + step, None], -torch.inf)
            outputs.append((scores.softmax(3) @ values).to(query.dtype))
            log_sums.append(scores.logsumexp(3))
    return torch.cat(outputs, 2), torch.cat(log_sums, 2)
