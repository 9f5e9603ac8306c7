"""Tuned dense: SFI's compiled graph with every head slow and no Selector, on our kernel or on unmasked SDPA."""

from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sfi_compile.config import Config
from sfi_compile.kernels.buffers import Attention
from sfi_compile.runtime.state import CacheState

DENSE_STEPS = 32  # dense steps all cost the same, so a few are enough
OWN_KERNEL, UNMASKED_SDPA = "dense, SFI's kernel", "dense, unmasked SDPA"
_PREFERENCE = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


def dense_config(config: Config) -> Config:
    return Config(max_interval=1, compiler=config.compiler)


def switch_to_sdpa(states: list[CacheState], length: int) -> None:
    """A fixed length, as a CUDA graph needs. It leaves out the few newest positions, in the baseline's favour."""

    def attend(attention: Attention, output: Tensor, *unused: Any) -> None:
        keys, values = (cache[:, :, :length] for cache in (attention.keys, attention.values))
        with sdpa_kernel(_PREFERENCE, set_priority=True):
            output.copy_(
                F.scaled_dot_product_attention(attention.query, keys, values, scale=attention.scale, enable_gqa=True)
            )

    for state in states:
        state.restart_with(state.config, replace(state.kernels, attend=attend))
