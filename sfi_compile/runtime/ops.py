"""The `torch.ops.sfi` ops that a compiled step calls.

A *handle* stands for the object that serves a step's ops. It is a tensor on the CPU, so reading it never waits for the
GPU. Ops declare it mutated. That keeps them alive and in order under any compiler, while state stays out of the graph.
"""

import itertools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from sfi_compile.kernels import kernels_for
from sfi_compile.kernels.attention import empty_output
from sfi_compile.kernels.linear import experts_reference, project_reference
from sfi_compile.runtime.draft_weights import as_drafted, hint_as_drafted

# Part of Inductor's cache key. Raise it with any change to a schema or a fake.
VERSION = "9"

_library = torch.library.Library("sfi", "DEF")
_numbers = itertools.count()
_by_number: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def new_handle(server: Any = None) -> Tensor:
    """A handle for `server`, which has a `device`, and a method for each op that it is called with."""
    number = next(_numbers)
    if server is not None:
        _by_number[number] = server
    with torch.inference_mode(False):
        return torch.tensor([number], device="cpu")


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any] = lambda *args: None) -> Any:
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sfi::{name}", fake, lib=_library)
    return getattr(torch.ops.sfi, name).default


def define_served(name: str, arguments: str, result: str = "()", fake: Callable[..., Any] = lambda *args: None) -> Any:
    """An op that takes a handle after the `arguments`."""

    def run(*args: Any) -> Any:
        server = _by_number[int(args[-1])]
        with made_current(server.device), without_autocast(server.device):
            return getattr(server, name)(*args[:-1])

    return define(f"{name}({arguments}, Tensor(a!) state) -> {result}", run, fake)


def made_current(device: torch.device) -> AbstractContextManager:
    """A block in which that device is the current one, on which Triton launches."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def without_autocast(device: torch.device) -> AbstractContextManager:
    """A block with autocast off, which would round the references' float32 logits."""
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()


def _project(
    hidden: Tensor,
    weights: list[Tensor],
    biases: list[Tensor],
    gated: bool,
    squares: Tensor | None = None,
    epsilon: float = 0,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    upcoming: Tensor | None = None,
    scales: list[Tensor] | None = None,
) -> list[Tensor]:
    with made_current(hidden.device):
        (weights, scales), upcoming = as_drafted(weights, scales), hint_as_drafted(upcoming)
        norm = squares, epsilon, residual, norm_weight
        return kernels_for(hidden.device).project(hidden, weights, biases, gated, *norm, upcoming, scales)


def _experts(hidden: Tensor, *others: Any) -> list[Tensor]:
    with made_current(hidden.device), without_autocast(hidden.device):
        return kernels_for(hidden.device).experts(hidden, *others)


# Where the server holds the cache, `keys` and `values` are only the step's own.
attend = define_served(
    "attend",
    "int layer, Tensor query, Tensor keys, Tensor values, float? scale, Tensor? bias, float? cap, "
    "Tensor? sink_logits, Tensor? upcoming",
    "Tensor",
    lambda layer, query, keys, values, *others: empty_output(query, values.shape[3]),
)
project = define(
    "project(Tensor hidden, Tensor[] weights, Tensor[] biases, bool gated, Tensor? squares=None, float epsilon=0, "
    "Tensor? residual=None, Tensor? norm_weight=None, Tensor? upcoming=None, Tensor[]? scales=None) -> Tensor[]",
    _project,
    project_reference.project,
)
experts = define(
    "experts(Tensor hidden, Tensor gate_up, Tensor down, Tensor shares, Tensor? chosen, int top_k, "
    "bool normalises=False, Tensor? squares=None, float epsilon=0, Tensor? residual=None, Tensor? norm_weight=None, "
    "Tensor? upcoming=None) -> Tensor[]",
    _experts,
    experts_reference.experts,
)
LAUNCHES = project, experts  # each takes its input first, and can end an RMS norm or start one
