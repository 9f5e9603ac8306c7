"""Sampled prefill for a transformers model that runs uncompiled: its calls of SDPA are taken as they come."""

from collections.abc import Callable, Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sfi_compile.config import Config
from sfi_compile.kernels.prefill import constants
from sfi_compile.runtime import prefill
from sfi_compile.runtime.notices import LEFT_DENSE, notices_for
from sfi_compile.runtime.prefill import tally
from sfi_compile.runtime.prefill.sdpa import SDPA, SampledSDPA
from sfi_compile.torch_private.modes import run_under
from sfi_compile.torch_private.modules import module_calls

_NO_SDPA = "its attention is not scaled_dot_product_attention; use attn_implementation='sdpa', or sfi_compile.generate"


class _Sampling(TorchFunctionMode):
    def __init__(self, model: nn.Module, config: Config) -> None:
        self._config, self._sdpa = config, SampledSDPA(prefill.Sampler.of(config))
        self._names = {module: name for name, module in model.named_modules()}
        self.calls = 0

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is not F.scaled_dot_product_attention:
            return function(*args, **(kwargs or {}))
        call = SDPA(*args, **(kwargs or {}))
        if call.attn_mask is None and not call.is_causal:  # an encoder's, or cross-attention
            return call.dense()
        modules = [module for module, *_ in module_calls()]
        numbers = (number for each in modules if isinstance(number := getattr(each, "layer_idx", None), int))
        name, number = self._names.get(modules[0], "attention"), next(numbers, self.calls)
        self.calls += 1
        if number in self._config.dense_layers:
            tally.count(name, LEFT_DENSE)
            return call.dense()
        return self._sdpa(call.as_autocast(), name, number)


def run_prefill(model: Any, config: Config, tokens: Tensor, keywords: Mapping[str, Any], run: Callable[[], Any]) -> Any:
    """Does `run`, which feeds the model those `tokens` with those `keywords`, and samples it where that gains."""
    cache: Any = keywords.get("past_key_values")
    reason = prefill.why_dense(config, model.device, model.dtype)
    if not reason and keywords.get("output_hidden_states"):
        reason = prefill.WANTS_EVERY_POSITION
    if not reason:
        # Reading a cache's length may wait for the GPU.
        is_wide = tokens.shape[1] > constants.CHUNK and hasattr(cache, "get_seq_length")
        held = int(cache.get_seq_length()) if is_wide else 0
        length = held + tokens.shape[1]
        reason = None if prefill.Span(held, length, length).sampled else prefill.TOO_SHORT
    if reason:
        tally.count("model", reason)
        return run()
    result = run_under(mode := _Sampling(model, config), run)
    if not mode.calls:
        tally.count("model", _NO_SDPA)
        notices_for(next(model.parameters())).warn(f"Prefill stays dense, since {_NO_SDPA}.")
    return result
