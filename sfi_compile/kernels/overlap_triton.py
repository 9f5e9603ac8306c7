"""From sm_90 on, a kernel can be launched while the one before it on the stream still runs, which hides the launch."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl


@functools.cache
def can_overlap(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (9, 0)


def overlap_arguments(device: torch.device) -> dict[str, Any]:
    """For the launch of a kernel that starts with `await_inputs`."""
    return {"OVERLAP": True, "launch_pdl": True} if can_overlap(device) else {"OVERLAP": False}


@triton.jit
def await_inputs(OVERLAP: tl.constexpr, RELEASE: tl.constexpr) -> None:
    """Must come before any load, store or return. With `RELEASE`, the next kernel may be launched from here on."""
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
        if RELEASE:
            tl.extra.cuda.gdc_launch_dependents()
