"""Checkpoints of compressed-tensors, which that library unpacks in place at the model's first forward pass.

It then leaves wrappers on the modules that Dynamo cannot trace. Those are replaced by what gives the same results.
"""

import sys
import threading
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfi_compile.models.user_code import package_of
from sfi_compile.torch_private.modules import hook_of, parameter_table

_lock = threading.Lock()


def unpack(model: nn.Module) -> None:
    """Does what the first forward pass would, and makes the result traceable. Any other model is left as it is."""
    if "compressed_tensors" not in sys.modules:
        return
    with _lock, torch.inference_mode(False), torch.no_grad():
        for module in [each for each in model.modules() if "ct_decompress_hook" in vars(each)]:
            if (hook := hook_of(module, module.ct_decompress_hook)) is not None:
                hook(module, ())
        modules = list(model.modules())
        _remove_idle_offloading(modules)
        for module in modules:
            if _has_quantized_forward(module):
                _replace_quantized_forward(module)


def _remove_idle_offloading(modules: list[nn.Module]) -> None:
    """The library makes every module move its weights and inputs, even if all are on one device."""
    tables = {each: table for each in modules if hasattr(table := parameter_table(each), "onload_device")}
    if len({str(device) for each in tables.values() for device in (each.onload_device, each.offload_device)}) != 1:
        return
    from compressed_tensors.offload.module import remove_module_offload

    for module in tables:
        remove_module_offload(module)
        if getattr(module.forward, "__func__", None) is type(module).forward:
            del module.forward


def _has_quantized_forward(module: nn.Module) -> bool:
    function = getattr(vars(module).get("forward"), "__func__", None)
    if function is None or package_of(function) != "compressed_tensors":
        return False
    wraps_its_class = getattr(function, "__wrapped__", None) is type(module).forward
    return function.__code__.co_name == "quantized_forward" and wraps_its_class


def _replace_quantized_forward(module: Any) -> None:
    """The library's forward assigns to its weight's `data`, even where it has nothing to round."""
    scheme, status = getattr(module, "quantization_scheme", None), getattr(module, "quantization_status", None)
    if status == "decompressed" and scheme and not scheme.input_activations and not scheme.output_activations:
        del module.forward
    elif type(module) is nn.Linear:
        vars(module)["forward"] = MethodType(_quantized_linear, module)


def _quantized_linear(self: Any, input: Tensor) -> Tensor:
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    scheme = getattr(self, "quantization_scheme", None)
    is_on = getattr(self, "quantization_enabled", True) and getattr(self, "quantization_status", None) is not None
    if scheme is None or not is_on:
        return F.linear(input, self.weight, self.bias)

    def rounded(value: Tensor, name: str, settings: Any) -> Tensor:
        return value if settings is None else forward_quantize(self, value, name, settings)

    # The library leaves a weight that it has unpacked as it is.
    weight = rounded(self.weight, "weight", scheme.weights)
    output = F.linear(rounded(input, "input", scheme.input_activations), weight, self.bias)
    return rounded(output, "output", scheme.output_activations)
