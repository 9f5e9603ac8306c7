"""One decode step's forward pass: compiled once for all cache lengths, and bound to each call's Config."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from sfi_compile.backend import raising
from sfi_compile.backend.capture import warn_of_no_graphs
from sfi_compile.backend.lowering import gpu_of, lower
from sfi_compile.backend.tokenizers import find_tokenizer
from sfi_compile.checks import first_line
from sfi_compile.config import Config
from sfi_compile.decode.cache import Cache, CacheView
from sfi_compile.decode.models import Decoder, Unsupported
from sfi_compile.passes import rewrite_attention
from sfi_compile.runtime import store
from sfi_compile.runtime.bound_graph import BoundGraph
from sfi_compile.runtime.plan import Plan
from sfi_compile.runtime.state import CacheState
from sfi_compile.torch_private.frames import compile_whole
from sfi_compile.torch_private.tensors import mark_dynamic
from sfi_compile.torch_private.tracing import changed_objects, tracing_errors

_caller: ContextVar["Forward"] = ContextVar("caller")


class Forward:
    def __init__(self, decoder: Decoder, cache: Cache, config: Config) -> None:
        self._decoder, self._cache, self.config = decoder, cache, config
        self._compiled = _compiled_step(tuple(config.dense_layers), config.compiler)
        self._has_run = False
        self.can_replay = True  # from a CUDA graph, as far as the passes so far have shown
        for tensor in (*cache.keys, *cache.values):
            mark_dynamic(tensor, 2)

    def __call__(self, tokens: Tensor, lengths: Tensor, running: Tensor) -> Tensor:
        """Write `tokens` [B, 1] at `lengths` [B], and return the logits [B, V]. A row not `running` reads nothing."""
        return self._call(self._compiled, tokens, lengths, running)

    def run_step(self, plan: Plan, lowered: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        return BoundGraph(replace(plan, config=self.config), lowered, find_tokenizer)(*inputs)

    def _call(self, compiled: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        outer = _caller.set(self)
        try:
            logits = compiled(self._decoder, *inputs, self._cache.keys, self._cache.values)
        except tracing_errors() as error:
            raise Unsupported(f"its decode step does not compile to one graph ({first_line(error)})") from error
        finally:
            _caller.reset(outer)
        if not self._has_run:
            raise RuntimeError("torch.compile is turned off in this process, so SFI cannot run.")
        return logits

    @property
    def states(self) -> list[CacheState]:
        return [state for keys in self._cache.keys for state in store.states_of(keys)]

    def forget_states(self) -> None:
        for keys in self._cache.keys:
            store.forget(keys)


def compile_for_forward(function: Callable[..., Tensor], backend: Callable[..., Any]) -> Callable[..., Tensor]:
    """All calls share a compiled graph, so what `backend` returns gets the `Forward` that runs it, and the inputs."""

    def for_any_forward(gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        changed, run = changed_objects(), backend(gm, example_inputs)

        def run_for_caller(*inputs: Any) -> Any:
            forward = _caller.get()
            forward._has_run = True
            if changed and forward.can_replay and forward._decoder.device.type == "cuda":
                forward.can_replay = False
                warn_of_no_graphs(f"each step changes the Python object {changed[0]}, and a replay would not")
            return run(forward, inputs)

        return run_for_caller

    return compile_whole(function, for_any_forward, _caller.get)


class _StepView(CacheView):
    def __init__(self, keys: list[Tensor], values: list[Tensor], lengths: Tensor) -> None:
        super().__init__(len(keys))
        self._keys, self._values, self._lengths = keys, values, lengths
        self._rows = torch.arange(len(lengths), device=lengths.device)

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self._keys[layer][self._rows, :, self._lengths] = keys[:, :, 0]
        self._values[layer][self._rows, :, self._lengths] = values[:, :, 0]
        return self._keys[layer], self._values[layer]


def _step(
    decoder: Decoder, tokens: Tensor, lengths: Tensor, running: Tensor, keys: list[Tensor], values: list[Tensor]
) -> Tensor:
    valid = torch.arange(keys[0].shape[2], device=tokens.device) < ((lengths + 1) * running)[:, None]
    # A row that is not running may stand past the model's table of positions.
    positions = (lengths * running)[:, None]
    return decoder.logits(tokens, positions, valid[:, None, None], _StepView(keys, values, lengths), 1)[:, 0]


@functools.cache
def _compiled_step(dense_layers: tuple[int, ...], compiler: str) -> Callable[..., Tensor]:
    """These two options shape the graph. The others only configure the state, so changing them compiles nothing."""

    def backend(gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        try:
            result = rewrite_attention(gm, Config(dense_layers=dense_layers, compiler=compiler))
        except ValueError as error:
            return raising(error)
        lowered = lower(result, example_inputs, None, is_replayed=gpu_of(example_inputs) is not None)
        return lambda forward, inputs: forward.run_step(result._plan, lowered, inputs)

    return compile_for_forward(_step, backend)
