"""A linear layer's weight as the projection kernel reads it: in 16 bits, or in 8 with a scale for each output."""

from typing import Any

import torch
from torch import fx

from sfi_compile.torch_private.graphs import example_value, is_plain_tensor

# torchao's, each with the dtype of its codes.
_QUANTISED = {"torchao.quantization.Int8Tensor": torch.int8, "torchao.quantization.Float8Tensor": torch.float8_e4m3fn}
_ACTIVATION_TERMS = ("act_quant_kwargs", "act_pre_scale")


def is_8_bit(weight: Any) -> bool:
    """Whether torchao's linear layer would multiply by codes and scales, and leave the activations as they are."""
    dtype = _QUANTISED.get(f"{type(weight).__module__}.{type(weight).__name__}")
    if dtype is None or any(getattr(weight, name, None) is not None for name in _ACTIVATION_TERMS):
        return False
    codes, scale = weight.qdata, weight.scale
    return (
        all(is_plain_tensor(each) and each.is_contiguous() for each in (codes, scale))
        and (codes.dtype, codes.shape) == (dtype, weight.shape)
        and scale.shape == (len(codes), 1)
    )


def stored_form(weight: fx.Node) -> tuple[fx.Node, fx.Node | None]:
    """The data and any scales of a graph's input. The nodes that take it apart follow the inputs."""
    if not is_8_bit(value := example_value(weight)):
        return weight, None
    parts = []
    with weight.graph.inserting_after(weight.graph.find_nodes(op="placeholder")[-1]):
        for name in ("qdata", "scale"):
            parts.append(weight.graph.call_function(getattr, (weight, name)))
            parts[-1].meta["example_value"] = getattr(value, name)
    return parts[0], parts[1]
