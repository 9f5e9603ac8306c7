"""How a mixture of experts runs in a decode step."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sfi_compile.kernels import is_hopper
from sfi_compile.kernels.linear import ALIGNMENT, PROJECTED_ROWS
from sfi_compile.runtime import ops
from sfi_compile.torch_private.modules import stand_in

_OURS, _BATCHED = "sfi", "batched_mm"
_PLAIN = "eager", "grouped_mm", "auto", _BATCHED  # transformers' own, which all compute the same
_VARIANTS = "has_bias", "is_transposed", "has_post_expert_norm", "_is_expert_parallel"


class Experts:
    """The experts of one call of the loop, with stand-ins for them, so that the model keeps its own implementation."""

    def __init__(self, modules: dict[str, Any], config: Any, like: Tensor) -> None:
        """`like` has the model's device and dtype."""
        own = {path: each for path, each in modules.items() if _is_experts(each)}
        routed = getattr(config, "num_experts_per_tok", None)
        weights = [weight for each in own.values() for weight in each.parameters() if weight.dim() == 3]
        self.all_bytes = sum(weight.nbytes for weight in weights)
        self.routed_bytes = sum(weight[: routed if isinstance(routed, int) else None].nbytes for weight in weights)

        waiting = _waiting_implementations(like.device, like.dtype) if own else ()
        # For any pass. Batched products copy the weights that each token needs, but they never wait for the device.
        self.for_passes = _using(_BATCHED, {path: each for path, each in own.items() if _name_of(each) in waiting})
        self.are_copied = bool(self.for_passes) or any(_name_of(each) == _BATCHED for each in own.values())
        fit = {path: each for path, each in own.items() if has_kernel(like) and _fits_kernel(each, like.dtype)}
        self.for_steps = self.for_passes | _using(_OURS, fit)
        # The kernel reads an expert again for each row that chose it, so it is for rows that mostly choose others.
        self.most_rows = min(self.all_bytes // self.routed_bytes, PROJECTED_ROWS) if fit else 0


@contextmanager
def experts_for_decoding(model: Any) -> Iterator[None]:
    """A block in which the model itself has batched products, for transformers' own loop."""
    before = model.get_experts_implementation() if any(map(_is_experts, model.modules())) else {}
    waiting = _waiting_implementations(model.device, model.dtype) if before else ()
    if (during := {part: _BATCHED if name in waiting else name for part, name in before.items()}) == before:
        yield
        return
    model.set_experts_implementation(during)
    try:
        yield
    finally:
        model.set_experts_implementation(before)


def has_kernel(like: Tensor) -> bool:
    return is_hopper(like.device) and like.itemsize == 2


def _is_experts(module: nn.Module) -> bool:
    """Whether transformers gives it a choice of implementations."""
    return "has_gate" in vars(module) and "config" in vars(module)


def _name_of(module: Any) -> str | None:
    return module.config._experts_implementation


def _using(implementation: str, modules: dict[str, Any]) -> dict[str, nn.Module]:
    if implementation == _OURS and modules:
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

        ALL_EXPERTS_FUNCTIONS.register(_OURS, _on_our_kernel)
    stand_ins = {path: stand_in(each, None) for path, each in modules.items()}
    for each in stand_ins.values():
        each.config = copy.copy(each.config)
        each.config._experts_implementation_internal = implementation
    return stand_ins


def _on_our_kernel(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    weights, dtype = (module.gate_up_proj, module.down_proj), module.down_proj.dtype
    if hidden_states.dtype != dtype:  # under autocast
        return _on_our_kernel(module, hidden_states.to(dtype), top_k_index, top_k_weights).to(hidden_states.dtype)
    return ops.experts(hidden_states, *weights, top_k_weights, top_k_index, top_k_index.shape[-1])[0]


def _fits_kernel(module: Any, dtype: torch.dtype) -> bool:
    """Whether each expert is down(silu(gate(x)) * up(x)), with plain weights."""
    from transformers.activations import ACT2FN
    from transformers.integrations import moe

    weights = [getattr(module, name, None) for name in ("gate_up_proj", "down_proj")]
    return (
        _name_of(module) in _PLAIN
        and "forward" not in vars(module)
        and module.has_gate
        and module.is_concatenated
        and not any(getattr(module, name, False) for name in _VARIANTS)
        and getattr(module._apply_gate, "__func__", None) is moe._default_apply_gate
        and type(getattr(module, "act_fn", None)) in (nn.SiLU, type(ACT2FN["silu"]))
        and all(type(each) is nn.Parameter and each.dtype == dtype and each.is_contiguous() for each in weights)
        and all(size % ALIGNMENT == 0 for size in module.down_proj.shape[1:])
    )


def _waiting_implementations(device: torch.device, dtype: torch.dtype) -> tuple[str, ...]:
    """Those that no graph can hold: a loop over experts always, and grouped products where they have no kernel."""
    if device.type != "cuda":
        return ("eager",)
    is_native = not torch.version.hip and torch.cuda.get_device_capability(device)[0] in (9, 10)
    return ("eager",) if is_native and dtype == torch.bfloat16 else ("eager", "grouped_mm", "auto")
