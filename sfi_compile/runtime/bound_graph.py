"""Calls a rewritten graph with the inputs of the original, by adding the state of whichever cache comes in."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sfi_compile.checks import SFIWarning
from sfi_compile.config import Config
from sfi_compile.kernels.buffers import BoundaryTable
from sfi_compile.runtime import boundaries, counters, store
from sfi_compile.runtime.state import CacheState, forbid_allocation_during_capture

LEFT_DENSE = "it is listed in dense_layers"
_NEW_CACHES_BEFORE_WARNING = 16
_warned = WeakIdKeyDictionary()


@dataclass(frozen=True)
class LayerGroup:
    """Rewritten layers that share a mask and a shape, and so one state."""

    layers: tuple[str, ...]
    keys_input: int  # the graph input that is the deepest layer's K cache
    keys_output: int | None  # the graph output that succeeds it, if the cache grows by cat
    sees_token_ids: bool


@dataclass(frozen=True)
class Plan:
    """What the pass found, in terms of the graph's inputs and outputs."""

    config: Config
    groups: tuple[LayerGroup, ...]
    skipped: counters.Skipped
    embedding_input: int | None  # the token embedding's weight, which tells one model from another


class BoundGraph:
    def __init__(
        self, plan: Plan, graph: Callable[..., Any], find_tokenizer: Callable[[Tensor], Any] = lambda weight: None
    ) -> None:
        self._plan = plan
        self._graph = graph
        self._find_tokenizer = find_tokenizer
        self._purposes = [(plan.config, group.layers) for group in plan.groups]
        self._new_caches_in_a_row = 0

    def __call__(self, *inputs: Any) -> Any:
        if not self._plan.groups:
            self._note_dense_step(inputs)
            return self._graph(*inputs)
        groups = list(zip(self._plan.groups, self._purposes, strict=True))
        outputs = self._run(inputs, [self._state(group, purpose, inputs) for group, purpose in groups])
        for group, purpose in groups:
            if group.keys_output is not None:
                store.hand_on(inputs[group.keys_input], outputs[group.keys_output], purpose)
        return outputs

    def _run(self, inputs: Sequence[Any], states: list[CacheState]) -> Any:
        try:
            return self._graph(*inputs, *(state.handle for state in states))
        finally:
            # Already done, unless the graph stopped half way.
            for state in states:
                state.second_stream.join()

    def _state(self, group: LayerGroup, purpose: Any, inputs: Sequence[Any]) -> CacheState:
        keys = inputs[group.keys_input]
        if (state := store.find(keys, purpose)) is not None:
            self._new_caches_in_a_row = 0
            return state
        forbid_allocation_during_capture(keys.device)
        self._new_caches_in_a_row += 1
        if self._new_caches_in_a_row == _NEW_CACHES_BEFORE_WARNING * len(self._plan.groups):
            self._warn_once(inputs, "The KV cache is replaced at every step, as in beam search, so SFI runs dense.")
        tally = counters.counters_for(keys.device, group.layers, self._plan.skipped)
        state = CacheState(self._plan.config, len(group.layers), self._boundaries(group, inputs, keys.device), tally)
        store.attach(keys, purpose, state)
        return state

    def _boundaries(self, group: LayerGroup, inputs: Sequence[Any], device: torch.device) -> BoundaryTable | None:
        config = self._plan.config
        if config.trigger == "interval" or config.max_interval == 1:
            return None
        if not group.sees_token_ids:
            problem = "SFI sees no token ids in this graph, so it uses the interval trigger."
            self._warn_once(inputs, f"{problem} Pass options={{'trigger': 'interval'}} to accept that.")
            return None
        if config.boundary_ids is not None:
            return boundaries.table_from_ids(tuple(config.boundary_ids), device)
        tokenizer = config.tokenizer
        # Looked up per call, since models of one class share a graph.
        if tokenizer is None and self._plan.embedding_input is not None:
            tokenizer = self._find_tokenizer(inputs[self._plan.embedding_input])
        if tokenizer is None:
            problem = "SFI found no tokenizer for this model, so it uses the interval trigger."
            self._warn_once(inputs, f"{problem} Pass 'tokenizer' or 'boundary_ids' in options.")
            return None
        return boundaries.table_from_tokenizer(tokenizer, device)

    def _note_dense_step(self, inputs: Sequence[Any]) -> None:
        if not self._plan.skipped:
            return
        counters.count_dense_step(self._plan.skipped)
        for layer, reason in self._plan.skipped:
            if reason != LEFT_DENSE:
                message = f"SFI has nothing to rewrite in this decode step, so it runs dense. {layer}: {reason}."
                if self._plan.config.strict:
                    raise RuntimeError(message)
                self._warn_once(inputs, message)
                return

    def _warn_once(self, inputs: Sequence[Any], message: str) -> None:
        """Once a model, however many graphs it has."""
        model = next((value for value in inputs if isinstance(value, torch.nn.Parameter)), self)
        if message not in (given := _warned.setdefault(model, set())):
            given.add(message)
            warnings.warn(message, SFIWarning, stacklevel=1)
