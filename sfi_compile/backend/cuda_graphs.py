"""Replays a decode step from a CUDA graph.

Each cache gets a graph of its own, freed with it. Inductor's CUDA graphs would not do: they stop recording after 128
new cache addresses, and cannot stand aside while the caller captures.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from sfi_compile.adapter.bound_graph import BoundGraph
from sfi_compile.adapter.cache_state import CacheState
from sfi_compile.adapter.plan import Plan
from sfi_compile.backend.capture import CapturedWork, warn_of_no_graphs
from sfi_compile.checks import first_line
from sfi_compile.passes.graph.memory import write_count
from sfi_compile.passes.graph.nodes import outputs_of
from sfi_compile.passes.weights import is_8_bit
from sfi_compile.torch_private.graphs import example_value, has_data_dependent_sizes, is_plain_tensor
from sfi_compile.torch_private.tensors import have_addresses, inner_tensors


def can_replay(graph: fx.Graph, plan: Plan) -> bool:
    """Whether it is a decode step on preallocated caches that stays on one GPU and needs nothing from the host."""
    if not plan.groups or any(group.growths for group in plan.groups):
        return False
    tensors = {node: value for node in graph.nodes if isinstance(value := example_value(node), Tensor)}
    # Dynamo passes a Python float as a CPU scalar. A graph holds for as long as that keeps its value.
    devices = {value.device for value in tensors.values() if value.is_cuda or value.dim() > 0}
    outputs = [tensors[node] for node in outputs_of(graph) if node in tensors]
    return (
        len(devices) == 1
        and all(
            is_plain_tensor(value) or (node.op == "placeholder" and is_8_bit(value)) for node, value in tensors.items()
        )
        and all(value.is_cuda and not value.requires_grad for value in outputs)
        and all(value.is_cuda or not write_count(node) for node, value in tensors.items())
        and not has_data_dependent_sizes(graph)
    )


def written_inputs(graph: fx.Graph) -> set[int]:
    return {index for index, node in enumerate(graph.find_nodes(op="placeholder")) if write_count(node)}


@dataclass(frozen=True)
class _InputView:
    """An output that is an input, or a view of one. Holding the tensor itself would keep the cache alive."""

    index: int
    geometry: tuple[Any, Any, int] | None  # size, stride, and offset from the input's; None for the input itself

    def of(self, inputs: Sequence[Any]) -> Tensor:
        source = inputs[self.index]
        if self.geometry is None:
            return source
        size, stride, offset = self.geometry
        return source.as_strided(size, stride, source.storage_offset() + offset)


class _Recording:
    """One CUDA graph. It reads the inputs in `copied` from buffers of its own, and all others where they are."""

    def __init__(self, run: Callable[[Sequence[Any]], Any], inputs: Sequence[Any], copied: list[int]) -> None:
        device = next(value.device for value in inputs if _on_gpu(value))
        with torch.inference_mode(False):
            self._copies = {index: _like(inputs[index]) for index in copied}
        self._quantised = [index for index, value in enumerate(inputs) if inner_tensors(value)]
        read, others = self._with_parts(inputs), {*self._copies, *self._quantised}
        self._addresses = [_address(None if index in others else value) for index, value in enumerate(read)]
        self._fixed = [index for index, address in enumerate(self._addresses) if address is not None]
        self._scalars = {index: _scalar(value) for index, value in enumerate(inputs) if not _on_gpu(value)}

        stand_ins = [self._copies.get(index, value) for index, value in enumerate(inputs)]
        self._graph = CapturedWork(
            lambda: [_as_input_view(output, stand_ins) or output for output in run(stand_ins)], device
        )

    def fits(self, inputs: Sequence[Any]) -> bool:
        # Sizes and strides need no check: Dynamo guards them, or passes them as scalars.
        scalars = {index: _scalar(inputs[index]) for index in self._scalars}
        return scalars == self._scalars and have_addresses(self._with_parts(inputs), self._addresses, self._fixed)

    def _with_parts(self, inputs: Sequence[Any]) -> list[Any]:
        return [*inputs, *(part for index in self._quantised for part in inner_tensors(inputs[index]))]

    def replay(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        for index, buffer in self._copies.items():
            _distinct(buffer).copy_(_distinct(inputs[index]))
        self._graph.replay()
        return tuple(_hand_out(output, inputs) for output in self._graph.outputs)


@dataclass
class _History:
    """What one cache's steps have looked like."""

    recording: _Recording | None = None
    buffers: list[Any] = field(default_factory=list)  # of the states that were recorded
    last_inputs: list[Any] = field(default_factory=list)  # of the last step, if it was not replayed; tensors weakly
    changing: set[int] = field(default_factory=set)


class ReplayedGraph(BoundGraph):
    """A graph that records a cache's second step. Comparing that with the first shows which inputs change."""

    def __init__(
        self, plan: Plan, graph: Callable[..., Any], find_tokenizer: Callable[[Any], Any], written: set[int]
    ) -> None:
        super().__init__(plan, graph, find_tokenizer)
        self._written = written
        self._histories: weakref.WeakKeyDictionary[CacheState, _History] = weakref.WeakKeyDictionary()
        self._capture_failed = False

    def _run(self, inputs: Sequence[Any], states: list[CacheState]) -> Any:
        run_directly = super()._run
        if self._capture_failed or torch.cuda.is_current_stream_capturing():
            return run_directly(inputs, states)
        history = self._histories.setdefault(states[0], _History())
        buffers = [getattr(state, "buffers", None) for state in states]
        if history.recording is None or history.buffers != buffers or not history.recording.fits(inputs):
            if None in buffers or not self._repeats_last_step(history, inputs):
                history.last_inputs = [weakref.ref(value) if _on_gpu(value) else _scalar(value) for value in inputs]
                return run_directly(inputs, states)
            try:
                recording = _Recording(lambda values: run_directly(values, states), inputs, sorted(history.changing))
            except RuntimeError as error:
                self._capture_failed = True
                warn_of_no_graphs(first_line(error))
                return run_directly(inputs, states)
            history.recording, history.buffers = recording, buffers
        history.last_inputs = []
        return history.recording.replay(inputs)

    def _repeats_last_step(self, history: _History, inputs: Sequence[Any]) -> bool:
        """Whether the steps differ only in tensors that can be copied in. Those are added to `history.changing`."""
        if not history.last_inputs:
            return False
        changed = set()
        for index, (last, value) in enumerate(zip(history.last_inputs, inputs, strict=True)):
            if not _on_gpu(value):
                if last != _scalar(value):
                    return False
            elif last() is not value:
                if index in self._written or isinstance(value, torch.nn.Parameter):
                    return False
                changed.add(index)
        history.changing |= changed
        return True


def _on_gpu(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cuda


def _address(value: Any) -> int | None:
    return value.data_ptr() if _on_gpu(value) else None


def _scalar(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value


def _like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _distinct(tensor: Tensor) -> Tensor:
    """The tensor without the repeats of an expansion, which cannot be written to."""
    strides = tensor.stride()
    return tensor[tuple(slice(None if stride else 1) for stride in strides)] if 0 in strides else tensor


def _as_input_view(output: Any, inputs: Sequence[Any]) -> _InputView | None:
    for index, value in enumerate(inputs):
        if value is output:
            return _InputView(index, None)
    for index, value in enumerate(inputs):
        is_plain = _on_gpu(value) and not inner_tensors(value)
        if is_plain and _on_gpu(output) and value.untyped_storage() is output.untyped_storage():
            return _InputView(index, (output.shape, output.stride(), output.storage_offset() - value.storage_offset()))
    return None


def _hand_out(output: Any, inputs: Sequence[Any]) -> Any:
    if isinstance(output, _InputView):
        return output.of(inputs)
    # The next replay overwrites the graph's own.
    return output.clone() if isinstance(output, Tensor) else output
