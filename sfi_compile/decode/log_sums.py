"""Attention that also gives each query's log-sum-exp, by which two parts of it can be merged."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_compile.torch_private.tensors import fused_attention_with_log_sums

_ALIGNMENT = 8  # of the head sizes that torch's GPU kernels take
_MOST_SCORES = 2**26  # at a time, where no kernel does


def attention_with_log_sums(
    query: Tensor, keys: Tensor, values: Tensor, is_causal: bool, scale: float | None, is_large: bool
) -> tuple[Tensor, Tensor]:
    """Unmasked SDPA, and log-sums [B, H, T]. `is_large` says that the same shapes will come again."""
    size = query.shape[3]
    scale = size**-0.5 if scale is None else scale
    if size % _ALIGNMENT and not query.is_cpu:
        query, keys, values = (F.pad(each, (0, -size % _ALIGNMENT)) for each in (query, keys, values))
    fused = fused_attention_with_log_sums(query, keys, values, is_causal, scale, is_large)
    output, log_sums = fused or _spelled_out(query, keys, values, is_causal, scale)
    return output[..., :size], log_sums


def _spelled_out(query: Tensor, keys: Tensor, values: Tensor, is_causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    keys, values, outputs, log_sums = keys.float(), values.float(), [], []
    positions = torch.arange(keys.shape[2], device=keys.device)
    step = max(1, _MOST_SCORES // keys.shape[:3].numel())
    with torch.autocast(query.device.type, enabled=False):
        for start in range(0, query.shape[2], step):
            scores = query[:, :, start : start + step].float() @ keys.mT * scale
            if is_causal:
                scores.masked_fill_(positions > positions[start : start + step, None], -torch.inf)
            outputs.append((scores.softmax(3) @ values).to(query.dtype))
            log_sums.append(scores.logsumexp(3))
    return torch.cat(outputs, 2), torch.cat(log_sums, 2)
