"""Tuned dense: SFI's compiled graph with every head slow and no Selector, on our kernel or on unmasked SDPA."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sfi_compile import Config
from sfi_compile.instruments import Attention

DENSE_STEPS = 32  # dense steps all cost the same, so a few are enough
OWN_KERNEL, UNMASKED_SDPA = "dense, SFI's kernel", "dense, unmasked SDPA"
_PREFERENCE = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


def dense_config(config: Config) -> Config:
    return Config(max_interval=1, compiler=config.compiler)


def sdpa_over(length: int) -> Callable[..., Tensor]:
    """A fixed length, as a CUDA graph needs. It leaves out the few newest positions, in the baseline's favour."""

    def attend(attention: Attention, *unused: Any) -> Tensor:
        keys, values = (cache[:, :, :length] for cache in (attention.view.keys, attention.view.values))
        if keys.data_ptr() == values.data_ptr():  # a latent store, which is too wide for SDPA's fast kernels
            weights = (attention.query[:, :, 0] * attention.scale @ keys[:, 0].mT).softmax(2)
            return (weights @ values[:, 0])[:, :, None]
        if keys.is_cpu:  # where it is faster if a group's queries pose as tokens of one head
            query = attention.query[:, :, 0].unflatten(1, (keys.shape[1], -1))
            return F.scaled_dot_product_attention(query, keys, values, scale=attention.scale).flatten(1, 2)[:, :, None]
        with sdpa_kernel(_PREFERENCE, set_priority=True):
            output = F.scaled_dot_product_attention(
                attention.query, keys, values, scale=attention.scale, enable_gqa=True
            )
        return output.to(attention.query.dtype).contiguous()

    return attend
