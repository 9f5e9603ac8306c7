"""The `torch.ops.sfi` ops that a rewritten graph calls.

Those of the method take a state's handle and declare it mutated. That keeps them alive and in order under any compiler,
while the state's buffers and the Config stay out of the graph. So does a cache that grows: its K and V are None here.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from sfi_compile.kernels import kernels_for, project_torch
from sfi_compile.runtime import view_write
from sfi_compile.runtime.handles import state_of

# Part of Inductor's cache key. Raise it with any change to a schema or a fake below.
VERSION = "5"

_library = torch.library.Library("sfi", "DEF")


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sfi::{name}", fake, lib=_library)
    return getattr(torch.ops.sfi, name).default


def _define_step(
    schema: str, run: Callable[..., Any] | None = None, fake: Callable[..., Any] = lambda *args: None
) -> Any:
    """The op's last argument is the handle. `run` gets its state first instead, and defaults to the state's method."""
    name = schema.partition("(")[0]

    def implementation(*args: Any) -> Any:
        *arguments, handle = args
        state = state_of(handle)
        with made_current(state.device), _without_autocast(state.device):
            return run(state, *arguments) if run else getattr(state, name)(*arguments)

    return _define(schema, implementation, fake)


def made_current(device: torch.device) -> AbstractContextManager:
    """Triton launches on the current device."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _without_autocast(device: torch.device) -> AbstractContextManager:
    """It would round the twins' float32 logits."""
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()


def _project(hidden: Tensor, *arguments: Any) -> list[Tensor]:
    with made_current(hidden.device):
        return kernels_for(hidden.device).project(hidden, *arguments)


def _join(state: Any, keys: list[Tensor], values: list[Tensor]) -> None:
    # The other tensors are arguments so that a compiler keeps them intact while the second stream may read them.
    state.join(keys[-1] if keys else None)


def _verified(query: Tensor, keys: Tensor, values: Tensor, *others: Any) -> Tensor:
    rows, heads, _, value_size = values.shape
    return query.new_empty(rows, heads, query.shape[2], query.shape[1] // heads, value_size)


trigger = _define_step(
    "trigger(Tensor query, Tensor? keys, Tensor? mask, Tensor? token_ids, Tensor? deepest_keys, int value_size, "
    "Tensor(a!) state) -> ()"
)
append = _define_step("append(int layer, Tensor keys, Tensor values, Tensor(a!) state) -> ()")
attend = _define_step(
    "attend(int layer, int value_size, Tensor query, Tensor? keys, Tensor? values, Tensor? bias, float? scale, "
    "float? cap, Tensor? sink_logits, Tensor? upcoming, Tensor(a!) state) -> Tensor",
    lambda state, layer, value_size, *others: state.attend(layer, *others),
    lambda layer, value_size, query, *others: query.new_empty(*query.shape[:3], value_size),
)
select = _define_step("select(int layer, Tensor? keys, Tensor? values, Tensor(a!) state) -> ()")
join = _define_step("join(Tensor[] keys, Tensor[] values, Tensor(a!) state) -> ()", _join)
verify = _define_step(
    "verify(Tensor query, Tensor keys, Tensor values, float? scale, Tensor? upcoming, Tensor(a!) state) -> Tensor",
    fake=_verified,
)
write = _define(
    "write(Tensor(a!) cache, SymInt[] geometry, str method, str form, SymInt[] numbers, Tensor[] tensors, "
    "Tensor source) -> ()",
    view_write.write,
    lambda *args: None,
)
project = _define(
    "project(Tensor hidden, Tensor[] weights, Tensor[] biases, bool gated, Tensor? squares=None, float epsilon=0, "
    "Tensor? residual=None, Tensor? norm_weight=None, Tensor? upcoming=None) -> Tensor[]",
    _project,
    project_torch.project,
)
