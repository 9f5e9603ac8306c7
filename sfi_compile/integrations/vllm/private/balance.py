"""Wraps vLLM's model runner, so that it feeds the tokens that find the balance: at its start, and after new weights."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

from sfi_compile.integrations.vllm.private import Engine
from sfi_compile.kernels.common.balance import made_up_tokens


class MadeUp(NamedTuple):
    """The pass that finds the balance."""

    tokens: int
    pages_of: Callable[[str], np.ndarray]  # those that a layer may have written


class _Watch:
    """What is known of one runner's weights and pages."""

    def __init__(self, model: Any) -> None:
        self.is_due = True
        self._groups: dict[str, int] = {}
        self._owners = np.empty(0, dtype=np.int16)
        # Trainers call it themselves, past the runner.
        if (load := getattr(model, "load_weights", None)) is not None:

            @functools.wraps(load)
            def load_weights(*args: Any, **keywords: Any) -> Any:
                self.is_due = True
                return load(*args, **keywords)

            model.load_weights = load_weights

    def follow_pages(self, cache_config: Any, tables: Any) -> None:
        """Notes which group last got each page, since groups of layers share their memory."""
        groups, append = cache_config.kv_cache_groups, tables.append_block_ids
        self._groups = {name: number for number, group in enumerate(groups) for name in group.layer_names}
        self._owners = np.full(cache_config.num_blocks, -1, dtype=np.int16)

        def append_block_ids(slot: int, pages: tuple[list[int], ...], overwrite: bool) -> None:
            for group, own in enumerate(pages):
                self._owners[own] = group
            append(slot, pages, overwrite)

        tables.append_block_ids = append_block_ids

    def pages_of(self, layer: str) -> np.ndarray:
        return np.flatnonzero(self._owners[1:] == self._groups.get(layer)) + 1  # page 0 stands for none


_running = threading.local()


def made_up() -> MadeUp | None:
    return getattr(_running, "made_up", None)


@functools.cache
def watch_weights() -> None:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    initialize, watches = GPUModelRunner.initialize_kv_cache, weakref.WeakKeyDictionary[Any, _Watch]()
    execute, dummy_run = GPUModelRunner.execute_model, GPUModelRunner._dummy_run
    replaced = GPUModelRunner.on_target_weights_replaced

    def find_if_due(runner: Any) -> None:
        if (watch := watches.get(runner)) is not None and watch.is_due:
            watch.is_due = False
            _feed_made_up_tokens(runner, watch)

    @functools.wraps(initialize)
    def initialize_kv_cache(runner: Any, *args: Any, **keywords: Any) -> Any:
        engine = Engine(runner.vllm_config)
        if runner not in watches and any(getattr(layer.impl, "has_sketch", False) for layer in engine.layers):
            watches[runner] = _Watch(runner.get_model())
        find_if_due(runner)
        result = initialize(runner, *args, **keywords)
        if engine.has_codes and not engine.connectors:
            watches[runner].follow_pages(runner.kv_cache_config, runner.block_tables)
        return result

    @functools.wraps(replaced)
    def on_target_weights_replaced(runner: Any) -> None:
        replaced(runner)
        if runner in watches:
            watches[runner].is_due = True

    def after_finding(run: Callable[..., Any]) -> Callable[..., Any]:
        """New weights are whole only when a pass comes. Idle ranks' dummy passes count, to keep all ranks in step."""

        @functools.wraps(run)
        def wrapped(runner: Any, *args: Any, **keywords: Any) -> Any:
            find_if_due(runner)
            return run(runner, *args, **keywords)

        return wrapped

    GPUModelRunner.initialize_kv_cache = initialize_kv_cache
    GPUModelRunner.on_target_weights_replaced = on_target_weights_replaced
    GPUModelRunner.execute_model, GPUModelRunner._dummy_run = after_finding(execute), after_finding(dummy_run)


def _feed_made_up_tokens(runner: Any, watch: _Watch) -> None:
    """Runs the pass in which vLLM measures memory, whose attention gives zeros, on the tokens that find the balance."""
    prepare, longest = runner.model_state.prepare_inputs, runner.max_model_len

    def prepare_inputs(batch: Any, *args: Any) -> Any:
        inputs, (ids, positions) = prepare(batch, *args), made_up_tokens(runner.vocab_size, longest, batch.num_tokens)
        _running.made_up = MadeUp(len(ids), watch.pages_of)
        batch.input_ids[: len(ids)] = ids
        inputs.get("positions", batch.positions)[..., : len(ids)] = positions
        if not runner.is_first_pp_rank:  # which is sent nothing in such a pass
            for each in runner.intermediate_tensors.tensors.values():
                each.copy_(torch.randn(each.shape, generator=torch.Generator().manual_seed(0), device="cpu"))
        elif runner.uses_inputs_embeds:
            runner.model_state.dummy_inputs_embeds(len(ids), batch.input_ids)
        return inputs

    with contextlib.ExitStack() as stack:
        stack.callback(setattr, _running, "made_up", None)
        stack.enter_context(mock.patch.object(runner.model_state, "prepare_inputs", prepare_inputs))
        if runner.speculator is not None:  # which holds running requests' drafts
            stack.enter_context(mock.patch.object(runner.speculator, "propose"))
        count = len(made_up_tokens(runner.vocab_size, longest, runner.max_num_tokens)[0])
        # With no adapter active, vLLM keeps those that are loaded.
        runner._dummy_run(count, skip_attn=True, skip_eplb=True, is_profile=True, num_active_loras=0)
