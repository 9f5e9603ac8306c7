"""The `torch.ops.sfi` ops that a rewritten graph calls.

Each takes a state's handle and declares it mutated. That keeps the ops alive and in order under any compiler, while
the state's buffers and the Config stay out of the graph.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from sfi_compile.runtime.state import CacheState, state_of

# Part of Inductor's cache key. Raise it with any change to a schema or a fake below.
VERSION = "2"

_ATTENTION = "Tensor query, Tensor keys, Tensor values, Tensor? bias, float? scale"
_library = torch.library.Library("sfi", "DEF")


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any] = lambda *args: None) -> Any:
    """The last argument of every op is the handle; `run` gets its state first instead."""

    def implementation(*args: Any) -> Any:
        *arguments, handle = args
        state = state_of(handle)
        # Triton launches on the current device.
        with torch.cuda.device(state.device) if state.device.type == "cuda" else nullcontext():
            return run(state, *arguments)

    name = _library.define(schema)
    _library.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sfi::{name}", fake, lib=_library)
    return getattr(torch.ops.sfi, name).default


def _join(state: CacheState, keys: list[Tensor], values: list[Tensor]) -> None:
    # The other tensors are arguments so that a compiler keeps them intact while the second stream may read them.
    state.join(keys[-1])


trigger = _define(
    "trigger(Tensor query, Tensor keys, Tensor? mask, Tensor? token_ids, Tensor deepest_keys, Tensor(a!) state) -> ()",
    CacheState.trigger,
)
fast_attention = _define(f"fast_attention(int layer, {_ATTENTION}, Tensor(a!) state) -> ()", CacheState.fast_attention)
guard = _define(
    "guard(int layer, Tensor query, Tensor(a!) state) -> Tensor",
    CacheState.guard,
    lambda layer, query, state: query.new_empty(query.shape),
)
slow_attention = _define(
    f"slow_attention(int layer, Tensor(b!) output, {_ATTENTION}, Tensor(a!) state) -> ()", CacheState.slow_attention
)
select = _define("select(int layer, Tensor keys, Tensor values, Tensor(a!) state) -> ()", CacheState.select)
join = _define("join(Tensor[] keys, Tensor[] values, Tensor(a!) state) -> ()", _join)
