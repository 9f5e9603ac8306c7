"""Keeps the memory busy between kernels, from sm_90 on.

A kernel can be launched while the one before it on the stream still runs, and it can ask for the next one's weights.
The two streams' kernels run side by side only if their registers fit on one multiprocessor.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_PREFETCH_BYTES = 8 * 2**20  # about what the memory can deliver in the gap between two large kernels


@functools.cache
def can_overlap(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (9, 0)


def overlap_arguments(device: torch.device) -> dict[str, Any]:
    """For the launch of a kernel that starts with `await_inputs`."""
    return {"OVERLAP": True, "launch_pdl": True} if can_overlap(device) else {"OVERLAP": False}


def register_limit(device: torch.device, registers: int) -> dict[str, int]:
    """For the launch of a kernel that would otherwise crowd out the other stream's. `registers` is for each thread."""
    return {"maxnreg": registers} if can_overlap(device) else {}


@triton.jit
def await_inputs(OVERLAP: tl.constexpr, RELEASE: tl.constexpr = False) -> None:
    """Must come before any load, store or return.

    With `RELEASE`, the next kernel may be launched from here on. That pays only in a tiny kernel: beside a large one,
    the next one's programs are placed unevenly, and take the room of the second stream's.
    """
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
        if RELEASE:
            tl.extra.cuda.gdc_launch_dependents()


def prefetch_arguments(weight: Tensor | None) -> tuple[Tensor | None, int, int, int]:
    if weight is None or not can_overlap(weight.device):
        return None, 0, 0, 0
    rows, width = weight.shape
    return weight, rows, width, min(_PREFETCH_BYTES // rows, 2 * width) // 128


@triton.jit
def prefetch(
    weight: tl.tensor, rows: tl.tensor, stride: tl.tensor, lines: tl.tensor, programs: tl.tensor, program: tl.tensor
) -> None:
    """The first `programs` ask for the first cache lines of each row of a 16-bit weight, and none waits for them."""
    for start in range(program * 128, rows * lines, programs * 128):
        line = tl.minimum(start + tl.arange(0, 128), rows * lines - 1)
        targets = weight + line // lines * stride + line % lines * 64
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [targets], tl.int32, False, 1)
