"""Calls a rewritten graph with the inputs of the original, by adding the state of whichever cache comes in."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sfi_compile.adapter import growth
from sfi_compile.adapter.cache_state import CacheState, forbid_allocation_during_capture, is_capturing, states_of
from sfi_compile.adapter.caller import Caller
from sfi_compile.adapter.placement import Placement, Purpose, place
from sfi_compile.adapter.plan import Growth, LayerGroup, Plan
from sfi_compile.config import Config
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.slow_fast import BoundaryTable
from sfi_compile.models.boundaries import table_for
from sfi_compile.runtime import counters
from sfi_compile.runtime.notices import LEFT_DENSE, Lookout, Notices, notices_for, sightings

_REPLACED_CACHES_BEFORE_WARNING = 3


class BoundGraph:
    def __init__(
        self, plan: Plan, graph: Callable[..., Any], find_tokenizer: Callable[[Any], Any] = lambda weight: None
    ) -> None:
        self._plan = plan
        self._graph = graph
        self._find_tokenizer = find_tokenizer
        self._placements: dict[str, Placement] = {}
        # Several may start from one input, as when all layers are given the same past.
        self._growths = dict.fromkeys(each for group in plan.groups for pair in group.growths for each in pair)
        self._newest_state: Callable[[], Any] = lambda: self
        self._replaced_caches = 0
        self._lookout = Lookout(is_needed=not plan.is_whole_model)

    def __call__(self, *inputs: Any) -> Any:
        plan = self._plan
        if not plan.groups and not plan.skipped:
            if self._lookout.is_needed and self._lookout.misses_attention((caller := Caller()).token_ids):
                self.notices(inputs, caller).sees_no_attention(plan.config.strict)
            return self._graph(*inputs)
        sightings.count += 1
        caller = Caller(looks=not plan.is_whole_model)
        if (path := caller.path) not in self._placements:
            self._placements[path] = place(plan, path)
        placement = self._placements[path]
        if placement.is_dense:
            self._note_dense_step(placement, self.notices(inputs, caller))
        elif placement.is_block:
            self.notices(inputs, caller).dense_blocks.clear()
        if not plan.groups:
            return self._graph(*inputs)

        states = [self._state(index, placement, inputs, caller) for index in range(len(plan.groups))]
        for group, state in zip(plan.groups, states, strict=True):
            state.check_copies((inputs[index] for index in group.cache_inputs), group.only_appends)
        if self._growths:
            outputs, grown = self._run_growing(inputs, states, placement)
        else:
            outputs, grown = self._run(inputs, states), {}
        for group, state in zip(plan.groups, states, strict=True):
            longer = [grown[each] for pair in group.growths for each in pair]
            state.note_cache(longer or (inputs[index] for index in group.cache_inputs))
        for state, purpose in zip(states, placement.purposes, strict=True):
            can_tell = state.config.method != "dense" and not is_capturing(state.device)
            if can_tell and state.restart_detector.is_stuck(state.buffers.trail.restarts):
                self.notices(inputs, caller).warn(
                    "The cache's valid positions do not grow by one a step, as under a sliding mask or in beam search, "
                    f"so SFI runs dense in {placement.in_general(purpose.layers[0])}."
                )
        return outputs

    def _run(self, inputs: Sequence[Any], states: list[CacheState]) -> Any:
        try:
            return self._graph(*inputs, *(state.handle for state in states))
        finally:
            for state in states:
                state.settle()

    def _run_growing(
        self, inputs: Sequence[Any], states: list[CacheState], placement: Placement
    ) -> tuple[Any, dict[Growth, Tensor]]:
        grown = {each: growth.extended(inputs[each.input], each.axes.order[2]) for each in self._growths}
        for group, purpose, state in zip(self._plan.groups, placement.purposes, states, strict=True):
            state.grown = [KVView(k.axes.view(grown[k]), v.axes.view(grown[v])) for k, v in group.growths]
            if group.growths:
                states_of(grown[group.growths[-1][0]])[purpose] = state
        try:
            outputs = list(self._run(inputs, states))
        finally:
            # A state that held its cache would keep both alive.
            for state in states:
                state.grown = []
        for each, cache in grown.items():
            for output in each.outputs:
                outputs[output] = cache
        return tuple(outputs), grown

    def _state(self, index: int, placement: Placement, inputs: Sequence[Any], caller: Caller) -> CacheState:
        group, purpose = self._plan.groups[index], placement.purposes[index]
        keys = inputs[group.keys_input]
        holder = caller.cache if group.is_written_earlier else None
        home = keys if holder is None else holder
        # Whoever holds an older or a cropped view of a growing cache starts afresh, and leaves its state alone.
        state = states_of(home).get(purpose) if not group.growths or growth.is_tip(keys) else None
        if state is not None and state.device == keys.device:
            self._replaced_caches = 0
        else:
            state = self._new_state(group, purpose, placement, inputs, caller)
            if not group.growths:
                states_of(home)[purpose] = state
        if not group.sees_token_ids and state.has_trigger:
            state.feed(caller.token_ids)
        return state

    def _new_state(
        self, group: LayerGroup, purpose: Purpose, placement: Placement, inputs: Sequence[Any], caller: Caller
    ) -> CacheState:
        device = inputs[group.keys_input].device
        forbid_allocation_during_capture(device)
        self._replaced_caches += self._newest_state() is None
        if self._replaced_caches == _REPLACED_CACHES_BEFORE_WARNING:
            message = "The KV cache is replaced at every step, as in beam search, so SFI runs dense."
            self.notices(inputs, caller).warn(message)
        skipped = dict(placement.skipped)
        rewritten = tuple(layer for layer in purpose.layers if layer not in skipped)
        tally = counters.counters_for(device, counters.Coverage(purpose.config.method, rewritten, placement.skipped))
        table = self._boundaries(group, purpose.config, inputs, caller)
        state = CacheState(purpose.config, len(group.layers), table, tally)
        self._newest_state = weakref.ref(state)
        return state

    def _boundaries(
        self, group: LayerGroup, config: Config, inputs: Sequence[Any], caller: Caller
    ) -> BoundaryTable | None:
        notices = self.notices(inputs, caller)
        if config.watches_tokens and not group.sees_token_ids and caller.token_ids is None:
            problem = "SFI sees no token ids in this step, so it uses the interval trigger."
            notices.warn(f"{problem} Pass options={{'trigger': 'interval'}} to accept that.")
            return None
        # Looked up for each cache, since models of one class share a graph.
        weight = caller.first_weight if self._plan.embedding_input is None else inputs[self._plan.embedding_input]
        return table_for(config, inputs[group.keys_input].device, lambda: self._find_tokenizer(weight), notices)

    def _note_dense_step(self, placement: Placement, notices: Notices) -> None:
        counters.count_dense_step(placement.skipped)
        unwanted = [(layer, reason) for layer, reason in placement.skipped if reason != LEFT_DENSE]
        if not unwanted or (placement.is_block and not notices.ends_dense_step(unwanted[0][0])):
            return
        layer, reason = unwanted[0]
        notices.runs_dense(placement.in_general(layer), reason, self._plan.config.strict)

    def notices(self, inputs: Sequence[Any], caller: Caller) -> Notices:
        weights = (caller.first_weight, *inputs)
        return notices_for(next((value for value in weights if isinstance(value, torch.nn.Parameter)), self))
