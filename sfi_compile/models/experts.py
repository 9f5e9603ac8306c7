"""How a mixture of experts runs in a decode step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def experts_for_decoding(model: Any) -> Iterator[None]:
    """On a GPU, grouped products may wait for the device, which a CUDA graph cannot hold. Batched ones never do."""
    before = model.get_experts_implementation() if hasattr(model, "get_experts_implementation") else {}
    replaced = _replaced_implementations(model.device, model.dtype) if before else ()
    during = {part: "batched_mm" if name in replaced else name for part, name in before.items()}
    if during == before:
        yield
        return
    model.set_experts_implementation(during)
    try:
        yield
    finally:
        model.set_experts_implementation(before)


def _replaced_implementations(device: torch.device, dtype: torch.dtype) -> tuple[str, ...]:
    if device.type != "cuda":
        return ()
    # Where torch has a kernel for grouped products, "auto" takes it, and nothing waits.
    has_kernel = not torch.version.hip and torch.cuda.get_device_capability(device)[0] in (9, 10)
    return ("grouped_mm",) if has_kernel and dtype == torch.bfloat16 else ("grouped_mm", "auto")
