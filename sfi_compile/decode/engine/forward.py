"""The forward pass of a step, or of a verification. It is compiled once for all cache lengths and options."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx

from sfi_compile.backend.capture import warn_of_no_graphs
from sfi_compile.backend.lowering import lower_own_step
from sfi_compile.checks import first_line
from sfi_compile.decode.engine.extras import Extras, by_row
from sfi_compile.decode.engine.layers import Layers
from sfi_compile.kernels.attention import scale_for
from sfi_compile.kernels.common.step import Batch
from sfi_compile.models.decoder import Decoder, Pass
from sfi_compile.models.refusals import Unsupported
from sfi_compile.runtime import ops
from sfi_compile.torch_private.frames import compile_whole
from sfi_compile.torch_private.tensors import inner_tensors, mark_dynamic
from sfi_compile.torch_private.tracing import changed_objects, tracing_errors

_caller: ContextVar["Forward"] = ContextVar("caller")


class _Foreseen(Exception):
    pass


class Forward:
    """The compiled forward pass, bound to one call's model and layers."""

    def __init__(self, decoder: Decoder, layers: Layers, extras: Extras, compiler: str) -> None:
        self._decoder, self._layers, self._extras, self._compiled = decoder, layers, extras, _compiled_pass(compiler)
        self.device, self.vocabulary = decoder.device, decoder.vocabulary
        self.history: list[Tensor] = []  # each recurrent state after each token of the last verifying pass
        self.can_replay = True  # from a CUDA graph, as far as the passes so far have shown
        self.last_run: tuple[Any, ...] = ()  # the compiled graph, and where the model's tensors were
        self._only_looks = False

    def __call__(self, tokens: Tensor, batch: Batch, depths: Tensor | None = None) -> Tensor:
        """Feeds `tokens` [B, W], and returns the logits [B, W, V]. Those of a tree come with their `depths`."""
        for each in () if depths is None else (tokens, depths):
            mark_dynamic(each, 1)
        self._fed, self.last_run, outer = (tokens, batch.lengths, batch.queries, depths), (), _caller.set(self)
        if not self._only_looks:
            self._layers.open(batch, depths)
        try:
            with _casting_afresh(self.device):
                logits, self.history = self._compiled(self._decoder, self._extras, *self._fed, self._layers.handle)
        except tracing_errors() as error:
            raise Unsupported(f"its decode step does not compile to one graph ({first_line(error)})") from error
        finally:
            _caller.reset(outer)
        self._layers.close()
        return logits

    def foresee(self, work: Callable[[], Any]) -> tuple[Any, ...]:
        """The `last_run` that `work` would leave. It is stopped once Dynamo's guards have chosen a graph."""
        self._only_looks = True
        try:
            with suppress(_Foreseen):
                work()
        finally:
            self._only_looks = False
        return self.last_run

    def _note_run(self, graph: Callable[..., Any], inputs: Sequence[Any], changed: list[str]) -> None:
        self.last_run = graph, *(_place_of(value) for value in inputs if not any(value is each for each in self._fed))
        if changed and self.can_replay and self.device.type == "cuda":
            self.can_replay = False
            warn_of_no_graphs(f"each step changes the Python object {changed[0]}, and a replay would not")
        if self._only_looks:
            raise _Foreseen


def _place_of(value: Any) -> Any:
    """What a CUDA graph keeps of an input: its address, or the value of a float, which comes as a CPU tensor."""
    if not isinstance(value, Tensor):
        return value
    if parts := inner_tensors(value):
        return [*map(_place_of, parts)]
    return value.item() if value.is_cpu and not value.dim() else value.data_ptr()


def _casting_afresh(device: torch.device) -> AbstractContextManager:
    """Turns autocast's cache off. It frees the cast weights after its block, but a CUDA graph would read on."""
    if not torch.is_autocast_enabled(device.type):
        return nullcontext()
    return torch.autocast(device.type, torch.get_autocast_dtype(device.type), cache_enabled=False)


def _pass(
    decoder: Decoder,
    extras: Extras,
    tokens: Tensor,
    lengths: Tensor,
    queries: Tensor | None,
    depths: Tensor | None,
    handle: Tensor,
) -> tuple[Tensor, list[Tensor]]:
    if not torch.compiler.is_compiling():
        raise RuntimeError("torch.compile is turned off in this process, so SFI cannot run.")

    def attend(
        site: int, query: Tensor, keys: Tensor, values: Tensor, scale: float | None, cap: float | None, sinks: Any
    ) -> Tensor:
        if (expansion := decoder.spec.expansions[site]) is None:
            return ops.attend(site, query, keys, values, scale, None, cap, sinks, None, handle)
        # The query and the result are multiplied, so that the latent store never is.
        folded, scale = torch.einsum("bhwd,hrd->bhwr", query, expansion.keys), scale_for(query, scale)
        output = ops.attend(site, folded.contiguous(), keys, values, scale, None, cap, sinks, None, handle)
        return torch.einsum("bhwr,hre->bhwe", output, expansion.values)

    places = -1 if queries is None or depths is None else depths - queries[:, None]
    # A row that is not fed gets position 0, since its own may lie past the model's table.
    is_fed = lengths[:, None] > 0
    positions, columns, steps = (lengths[:, None] + places + extras.offsets) * is_fed
    given = Pass(positions, attend, extras.cache_layers, columns[:, 0].max() if decoder.spec.needs_length else None)
    before, history = [state.clone() for state in extras.states], extras.states[:0]
    if extras.rotary_tables:
        decoder.rotary.look_up = extras.rotary_tables, steps
    if before and queries is not None:
        logits, history = decoder.logits_and_states(tokens, given)
    else:
        logits = decoder.logits_in_loop(tokens, given, is_step=queries is None)
    if extras.rotary_tables:
        decoder.rotary.look_up = None
    # A row that is not fed keeps its state, and so does one whose draft is yet to be judged.
    for state, old in zip(extras.states, before, strict=True):
        state.copy_(by_row(is_fed[:, 0], state, old) if queries is None else old)
    return logits, history


@functools.cache
def _compiled_pass(compiler: str) -> Callable[..., Any]:
    def backend(gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        changed, lowered = changed_objects(), lower_own_step(gm, example_inputs, compiler)

        def run(*inputs: Any) -> Any:
            _caller.get()._note_run(lowered, inputs, changed)
            return lowered(*inputs)

        return run

    return compile_whole(_pass, backend, _caller.get)
