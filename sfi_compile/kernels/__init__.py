"""Triton kernels (`*_triton.py`), each beside its plain PyTorch twin (`*_torch.py`).

A twin has the same signature as its kernel. It is the specification, and what runs off the GPU.
"""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass

import torch

_FUNCTIONS = {
    "schedule": ("open_step", "close_step"),
    "drift": ("note_misses",),
    "attention": ("attend",),
    "verify": ("verify",),
    "project": ("project",),
    "score": ("lookahead_scores", "paper_scores"),
    "top_k": ("top_k",),
    "select": ("keep", "pack"),
}


@dataclass(frozen=True)
class Kernels:
    open_step: Callable[..., None]
    close_step: Callable[..., None]
    note_misses: Callable[..., None]
    attend: Callable[..., None]
    verify: Callable[..., torch.Tensor]
    project: Callable[..., list[torch.Tensor]]
    lookahead_scores: Callable[..., None]
    paper_scores: Callable[..., None]
    top_k: Callable[..., None]
    keep: Callable[..., None]
    pack: Callable[..., None]


@functools.cache
def load_kernels(flavour: str) -> Kernels:
    """`flavour` is "torch" or "triton". Loading is lazy because Triton is not on every platform."""
    modules = {job: importlib.import_module(f"{__name__}.{job}_{flavour}") for job in _FUNCTIONS}
    return Kernels(**{name: getattr(modules[job], name) for job, names in _FUNCTIONS.items() for name in names})


def kernels_for(device: torch.device) -> Kernels:
    return load_kernels("triton" if device.type == "cuda" else "torch")


def can_run_on(device: torch.device) -> bool:
    return device.type != "cuda" or importlib.util.find_spec("triton") is not None


def projects_faster_on(device: torch.device) -> bool:
    """The projection kernel is tuned for Hopper, needs its shared memory, and was compared with cuBLAS only there."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] == 9
