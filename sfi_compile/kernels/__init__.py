"""Triton kernels, in a folder for each job. `kernel.py` holds a kernel and its launch, and `twin.py` its PyTorch twin.

A twin has the same signature as the launch. It is the specification, and what runs off the GPU, but
for what `cpu/` has in C.

Kernels take their arguments in named groups. Triton 3.6 needs these to be flat NamedTuples, with no field called
`values` or `type`, and no bool but a constexpr. It cannot compare one with None either, so a group that a launch does
without is passed as `absent(Group)`, and the kernel looks at a field.
"""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

_FUNCTIONS = {
    "masks": ("read_mask", "save_probes"),
    "schedule": ("open_step", "close_step"),
    "pieces": ("deal",),
    "guard": ("prepare", "note_misses", "note_far"),
    "sketch": ("aim",),
    "scan": ("scan",),
    "draw": ("draw",),
    "attention": ("attend",),
    "latent": ("attend_latent",),
    "verification": ("verify",),
    "scores": ("lookahead_scores", "paper_scores"),
    "selection": ("top_k", "pack"),
    "linear": ("project",),
    "noise": ("waits",),
    "sampling": ("sample",),
    "checksum": ("checksums",),
}
_IN_C = ("prepare", "aim", "scan", "attend", "note_misses", "lookahead_scores", "top_k")
_WIDEST_HEAD = 1024  # bytes; a tile of wider ones does not fit in shared memory
DTYPES = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True)
class Kernels:
    read_mask: Callable[..., None]
    save_probes: Callable[..., None]
    open_step: Callable[..., None]
    close_step: Callable[..., None]
    deal: Callable[..., None]
    prepare: Callable[..., None]
    note_misses: Callable[..., None]
    note_far: Callable[..., None]
    aim: Callable[..., None]
    scan: Callable[..., None]
    draw: Callable[..., None]
    attend: Callable[..., torch.Tensor]
    attend_latent: Callable[..., torch.Tensor]
    verify: Callable[..., torch.Tensor]
    lookahead_scores: Callable[..., None]
    paper_scores: Callable[..., None]
    top_k: Callable[..., None]
    pack: Callable[..., None]
    project: Callable[..., list[torch.Tensor]]
    waits: Callable[..., torch.Tensor]
    sample: Callable[..., tuple[torch.Tensor, torch.Tensor]]
    checksums: Callable[..., torch.Tensor]


def absent(group: Any) -> Any:
    return group._make([None] * len(group._fields))


@functools.cache
def load_kernels(flavour: str) -> Kernels:
    """`flavour` is "twin", "kernel" or "cpu". Loading is lazy because Triton is not on every platform."""
    if flavour == "cpu":
        launch = importlib.import_module(f"{__name__}.cpu.launch")
        return replace(load_kernels("twin"), **{name: getattr(launch, name) for name in _IN_C})
    modules = {job: importlib.import_module(f"{__name__}.{job}.{flavour}") for job in _FUNCTIONS}
    return Kernels(**{name: getattr(modules[job], name) for job, names in _FUNCTIONS.items() for name in names})


def kernels_for(device: torch.device) -> Kernels:
    return load_kernels({"cuda": "kernel", "cpu": "cpu"}.get(device.type, "twin"))


def why_unfit(dtype: torch.dtype, widest_head: int, device: torch.device) -> str | None:
    """Why SFI cannot run on such heads, if it cannot."""
    if dtype not in DTYPES:
        return "Q, K and V are not float16, bfloat16 or float32"
    if device.type != "cuda":
        return None
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    most = _WIDEST_HEAD // dtype.itemsize
    return f"heads are wider than {most}" if widest_head > most else None


def why_no_fp8(device: torch.device) -> str | None:
    """Triton has this format on NVIDIA's cards from sm_89 on."""
    if device.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability(device) < (8, 9)):
        return "it needs a CPU, or an NVIDIA GPU from sm_89 on"
    return None


def is_hopper(device: torch.device) -> bool:
    """The projection kernel and the wide latent one need its shared memory, and beat cuBLAS there."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] == 9
