"""Triton kernels, in a folder for each method or job. `NAME.py` has a kernel, and `NAME_reference.py` its reference.

A reference is plain PyTorch with the signature of the kernel's launch. It is the specification, and what runs off the
GPU, but for what `cpu/` has in C.

Kernels take their arguments in named groups. Triton 3.6 needs these to be flat NamedTuples, with no field called
`values` or `type`, and no bool but a constexpr. It cannot compare one with None either, so a group that a launch does
without is passed as `absent(Group)`, and the kernel looks at a field.
"""

import functools
import importlib
import importlib.util
from types import SimpleNamespace
from typing import Any

import torch

_FUNCTIONS = {
    "common.store": ("store_kv", "keep_paths"),
    "common.counts": ("count_step",),
    "attention.decode": ("attend",),
    "attention.latent": ("attend_latent",),
    "attention.multi_query": ("attend_multi_query",),
    "attention.shared_prefix": ("attend_shared",),
    "low_bit.encode": ("encode",),
    "low_bit.widen": ("widen", "restore_edges"),
    "low_bit.attend": ("attend_coded",),
    "sampled.schedule": ("open_sampled",),
    "sampled.sketch": ("sketch_blocks",),
    "sampled.scan_query": ("make_scan_query",),
    "sampled.scan": ("scan",),
    "sampled.attend": ("attend_sampled",),
    "prefill.probe": ("probe",),
    "prefill.draw": ("draw_keys",),
    "prefill.attend": ("attend_chunks",),
    "slow_fast.schedule": ("open_slow_fast",),
    "slow_fast.scores": ("paper_scores",),
    "slow_fast.top_k": ("top_k", "pack"),
    "masks.read_mask": ("read_mask", "save_probes"),
    "linear.project": ("project",),
    "linear.experts": ("experts",),
    "drafts.look_up": ("look_up",),
    "drafts.grow": ("grow",),
    "drafts.recycle": ("recycle",),
    "token_sampling.noise": ("waits",),
    "token_sampling.top_k": ("sample",),
    "checksum.checksum": ("checksums",),
}
_IN_C = ("store_kv", "attend", "make_scan_query", "scan", "attend_sampled")
_WIDEST_HEAD = 1024  # bytes; a tile of wider ones does not fit in shared memory
DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class Kernels(SimpleNamespace):
    """One implementation of every function in `_FUNCTIONS`."""

    def replacing(self, **functions: Any) -> "Kernels":
        return Kernels(**vars(self) | functions)


def absent(group: Any) -> Any:
    return group._make([None] * len(group._fields))


@functools.cache
def load_kernels(flavour: str) -> Kernels:
    """The "reference", "triton" or "cpu" set. Loading is lazy because Triton is not on every platform."""
    if flavour == "cpu":
        launch = importlib.import_module(f"{__name__}.cpu.launch")
        return load_kernels("reference").replacing(**{name: getattr(launch, name) for name in _IN_C})
    suffix = {"triton": "", "reference": "_reference"}[flavour]
    modules = {job: importlib.import_module(f"{__name__}.{job}{suffix}") for job in _FUNCTIONS}
    return Kernels(**{name: getattr(modules[job], name) for job, names in _FUNCTIONS.items() for name in names})


def kernels_for(device: torch.device) -> Kernels:
    return load_kernels({"cuda": "triton", "cpu": "cpu"}.get(device.type, "reference"))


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


def is_hopper(device: torch.device) -> bool:
    """Whether it is sm_90, whose shared memory the projection kernel and the wide latent one need."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] == 9
