"""The forward pass of a step, or of a verification. It is compiled once for all cache lengths and options."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx

from sfi_compile.backend.capture import warn_of_no_graphs
from sfi_compile.backend.lowering import lower_own_step
from sfi_compile.checks import first_line
from sfi_compile.decode.layers import Layers
from sfi_compile.kernels.step import Batch
from sfi_compile.models.decoder import Decoder
from sfi_compile.models.refusals import Unsupported
from sfi_compile.runtime import ops
from sfi_compile.torch_private.frames import compile_whole
from sfi_compile.torch_private.tensors import mark_dynamic
from sfi_compile.torch_private.tracing import changed_objects, tracing_errors

_caller: ContextVar["Forward"] = ContextVar("caller")


class Forward:
    """For one call of `generate`."""

    def __init__(self, decoder: Decoder, layers: Layers, compiler: str) -> None:
        self._decoder, self._layers, self._compiled = decoder, layers, _compiled_pass(compiler)
        self.can_replay = True  # from a CUDA graph, as far as the passes so far have shown
        self.last_run: tuple[Any, ...] = ()  # the compiled graph, and where the model's tensors were

    def __call__(self, tokens: Tensor, batch: Batch) -> Tensor:
        """Feed `tokens` [B, W], and return the logits [B, W, V]."""
        if tokens.shape[1] > 1:
            mark_dynamic(tokens, 1)
        self._fed, self.last_run, outer = (tokens, batch.lengths, batch.queries), (), _caller.set(self)
        self._layers.open(batch)
        try:
            logits = self._compiled(self._decoder, *self._fed, self._layers.handle)
        except tracing_errors() as error:
            raise Unsupported(f"its decode step does not compile to one graph ({first_line(error)})") from error
        finally:
            _caller.reset(outer)
        self._layers.close()
        return logits

    def _note_run(self, graph: Callable[..., Any], inputs: Sequence[Any], changed: list[str]) -> None:
        self.last_run = graph, *(_place_of(value) for value in inputs if not any(value is each for each in self._fed))
        if changed and self.can_replay and self._decoder.device.type == "cuda":
            self.can_replay = False
            warn_of_no_graphs(f"each step changes the Python object {changed[0]}, and a replay would not")


def _place_of(value: Any) -> Any:
    """Dynamo passes a Python float as a tensor on the CPU, whose value a CUDA graph would keep."""
    if not isinstance(value, Tensor):
        return value
    return value.item() if value.is_cpu and not value.dim() else value.data_ptr()


def _pass(decoder: Decoder, tokens: Tensor, lengths: Tensor, queries: Tensor | None, handle: Tensor) -> Tensor:
    if not torch.compiler.is_compiling():
        raise RuntimeError("torch.compile is turned off in this process, so SFI cannot run.")

    def attend(layer: int, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        return ops.attend(layer, query, keys, values, scale, None, None, None, None, handle)

    places, counts = torch.arange(tokens.shape[1], device=tokens.device), 1 if queries is None else queries[:, None]
    # What is not fed gets position 0, since its own may lie past the model's table.
    positions = (lengths[:, None] - counts + places).clamp(min=0) * (places < counts)
    return decoder.logits(tokens, positions, attend)


@functools.cache
def _compiled_pass(compiler: str) -> Callable[..., Tensor]:
    def backend(gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        changed, lowered = changed_objects(), lower_own_step(gm, example_inputs, compiler)

        def run(*inputs: Any) -> Any:
            _caller.get()._note_run(lowered, inputs, changed)
            return lowered(*inputs)

        return run

    return compile_whole(_pass, backend, _caller.get)
