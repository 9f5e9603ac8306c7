"""Keeps the memory busy between kernels, from sm_90 on.

A kernel can be launched while the one before it on the stream still runs, and it can ask for the next one's weights.
The two streams' kernels run side by side only if their registers fit on one multiprocessor.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels import absent

_PREFETCHED = 4 * 2**20  # elements: about what the memory can deliver in the gap between two large kernels


@functools.cache
def can_overlap(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (9, 0)


def overlap_arguments(device: torch.device) -> dict[str, Any]:
    """The launch arguments of a kernel that starts with `await_inputs`."""
    return {"OVERLAP": True, "launch_pdl": True} if can_overlap(device) else {"OVERLAP": False}


def register_limit(device: torch.device, registers: int) -> dict[str, int]:
    """The launch argument that limits a thread's registers, so that other programs fit beside the kernel's."""
    return {"maxnreg": registers} if can_overlap(device) else {}


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Waits for the kernel before. Only loads of a batch that an ordinary launch has opened may come earlier."""
    if OVERLAP:
        tl.extra.cuda.gdc_wait()


@triton.jit
def release_next(OVERLAP: tl.constexpr) -> None:
    """The next kernel may be launched once every program has come this far, or has ended.

    Early in a large kernel that does not pay while the second stream is busy: the next one's programs are placed
    unevenly, and take the room of that stream's.
    """
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()


class Upcoming(NamedTuple):
    """A weight, and how many cache lines of each of its rows to ask for."""

    weight: Tensor
    rows: int
    stride: int
    lines: int
    LINE: tl.constexpr  # elements


def upcoming_of(weight: Tensor | None) -> Upcoming:
    if weight is None or not can_overlap(weight.device):
        return absent(Upcoming)
    (rows, width), line = weight.shape, 128 // weight.itemsize
    return Upcoming(weight, rows, width, min(_PREFETCHED // rows, width) // line, tl.constexpr(line))


@triton.jit
def prefetch(upcoming: Upcoming, programs: tl.tensor, program: tl.tensor) -> None:
    """The first `programs` share the asking, and none waits for the answer."""
    for start in range(program * 128, upcoming.rows * upcoming.lines, programs * 128):
        line = tl.minimum(start + tl.arange(0, 128), upcoming.rows * upcoming.lines - 1)
        targets = upcoming.weight + line // upcoming.lines * upcoming.stride + line % upcoming.lines * upcoming.LINE
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [targets], tl.int32, False, 1)
