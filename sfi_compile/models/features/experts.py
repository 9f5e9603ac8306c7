"""How a mixture of experts runs in a decode step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


@contextmanager
def experts_for_decoding(model: Any) -> Iterator[None]:
    """A block with batched products for experts that would wait for the device, which no graph can hold."""
    before, during = _implementations(model)
    if during == before:
        yield
        return
    model.set_experts_implementation(during)
    try:
        yield
    finally:
        model.set_experts_implementation(before)


def copies_experts(model: Any) -> bool:
    """Whether steps use batched products, which copy the weights that each token needs."""
    return "batched_mm" in _implementations(model)[1].values()


def unread_expert_bytes(model: Any) -> int:
    """The bytes of the experts that one token is not routed to."""
    routed = getattr(model.config.get_text_config(decoder=True), "num_experts_per_tok", None)
    weights = _expert_weights(model) if isinstance(routed, int) else ()
    return sum(weight[routed:].nbytes for weight in weights)


def _implementations(model: Any) -> tuple[dict[str, str], dict[str, str]]:
    """The experts' implementations by part of the model: its own, and those for steps."""
    before = model.get_experts_implementation() if hasattr(model, "get_experts_implementation") else {}
    replaced = _replaced_implementations(model.device, model.dtype) if before else ()
    if not any(name in replaced for name in before.values()) or not _expert_weights(model):
        return before, before
    return before, {part: "batched_mm" if name in replaced else name for part, name in before.items()}


def _expert_weights(model: Any) -> list[Tensor]:
    if not any("expert" in name and name[0] != "_" for name in vars(model.config.get_text_config(decoder=True))):
        return []  # which spares most models a walk
    return [weight for name, weight in model.named_parameters() if "experts" in name and weight.dim() == 3]


def _replaced_implementations(device: torch.device, dtype: torch.dtype) -> tuple[str, ...]:
    """The implementations that wait: a loop over experts always, and grouped products where they have no kernel."""
    if device.type != "cuda":
        return ("eager",)
    has_kernel = not torch.version.hip and torch.cuda.get_device_capability(device)[0] in (9, 10)
    return ("eager",) if has_kernel and dtype == torch.bfloat16 else ("eager", "grouped_mm", "auto")
