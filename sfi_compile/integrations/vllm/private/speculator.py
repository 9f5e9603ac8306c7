"""Exact mode as one of vLLM's speculators: the served model drafts, in sampled steps that no scheduler sees.

A draft's K and V go to the row's own pages, where the dense pass that verifies it writes over them. The draft and that
pass draw with the same random numbers, and a token stands if both choose it. So the tokens are those of plain steps.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.ec_connector import NO_OP_EC_CONNECTOR
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from sfi_compile.integrations.vllm import NAME, config_of
from sfi_compile.integrations.vllm.private import Engine
from sfi_compile.integrations.vllm.private.runner import drafting

_NO_TOKEN = -1


def _objection_to(config: Any) -> str | None:
    if getattr(config.attention_config.backend, "name", None) != NAME:
        return f"it needs --attention-backend {NAME}"
    if (options := config_of(Engine(config).options)).method != "sampled":
        return f"it drafts by sampling, which the {options.method} method does not. Use the preset 'default' or 'fast'"
    if config.model_config.is_hybrid or config.model_config.is_encoder_decoder:
        return "it cannot draft with recurrent layers or an encoder"
    if config.parallel_config.pipeline_parallel_size > 1 or config.parallel_config.data_parallel_size > 1:
        return "it cannot draft with pipeline parallelism, or with experts across data-parallel ranks"
    if config.aux_output_config.enabled:
        return "its drafts would overwrite the routed experts that vLLM is to return"
    if config.speculative_config.rejection_sample_method != "standard":
        return "it has its own test for a drafted token, so leave out rejection_sample_method"
    return None


class Speculator(BaseSpeculator):
    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        if objection := _objection_to(vllm_config):
            raise ValueError(f"Cannot use exact mode: {objection}.")
        self.lengths: dict[str, int] = {}  # of the next drafts, by request
        self._longest = vllm_config.num_speculative_tokens
        _watch_runners()

    def attach(self, runner: Any) -> None:
        self._runner: Any = weakref.proxy(runner)
        runner.rejection_sampler._verify = self._verify

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """The model's own graphs serve."""

    def capture(self) -> None:
        pass

    def propose(self, input_batch: Any, *args: Any, dummy_run: bool = False, **keywords: Any) -> Tensor:
        names = input_batch.req_ids
        lengths = np.array([0 if dummy_run else self.lengths.get(name, 0) for name in names])
        if not lengths.any():
            return input_batch.idx_mapping.new_full((len(names), self._longest), _NO_TOKEN)
        states = self._runner.req_states
        drafts = torch.full_like(states.draft_tokens, _NO_TOKEN)
        with self._off_the_record():
            states.num_computed_tokens_np[input_batch.idx_mapping_np] += input_batch.num_scheduled_tokens
            for place in range(lengths.max()):
                batch, tokens = self._step(
                    [name for name, length in zip(names, lengths, strict=True) if length > place]
                )
                drafts[batch.idx_mapping, place] = states.last_sampled_tokens.view(-1)[batch.idx_mapping] = tokens
                states.num_computed_tokens.gpu[batch.idx_mapping] += 1
                states.num_computed_tokens_np[batch.idx_mapping_np] += 1
        return drafts[input_batch.idx_mapping]

    @contextlib.contextmanager
    def _off_the_record(self) -> Iterator[None]:
        """Steps in this leave nothing but K and V. vLLM's staging buffers, too, last for only two steps at a time."""
        runner, states = self._runner, self._runner.req_states
        with contextlib.ExitStack() as stack:
            for tensor in (states.num_computed_tokens.gpu, states.last_sampled_tokens):
                stack.callback(tensor.copy_, tensor.clone())
            for array in (states.num_computed_tokens_np, states.num_computed_prefill_tokens):
                stack.callback(np.copyto, array, array.copy())
            stack.enter_context(mock.patch.object(runner.block_tables, "apply_staged_writes", lambda: None))
            stack.enter_context(mock.patch.object(runner.draft_tokens_handler, "begin_step", lambda output: None))
            stack.enter_context(mock.patch.object(runner, "ec_connector", NO_OP_EC_CONNECTOR))
            runner.kv_connector.set_disabled(True)
            stack.callback(runner.kv_connector.set_disabled, False)
            stack.enter_context(drafting())
            yield

    def _step(self, names: list[str]) -> tuple[Any, Tensor]:
        """Those requests' next tokens. Penalties and other processors are left to the pass that verifies."""
        runner, output = self._runner, SchedulerOutput.make_empty()
        output.num_scheduled_tokens, output.total_num_scheduled_tokens = dict.fromkeys(names, 1), len(names)
        runner.execute_model(output)
        state, runner.execute_model_state = runner.execute_model_state, None
        batch, settings = state.input_batch, runner.sampler.sampling_states
        logits = runner.model_state.compute_sample_logits(state.hidden_states[: len(names)]).float()
        settings.apply_temperature(logits, batch.idx_mapping, batch.idx_mapping_np)
        settings.apply_min_p(logits, batch.idx_mapping, batch.idx_mapping_np)
        logits = settings.apply_top_k_top_p(logits, batch.idx_mapping, batch.idx_mapping_np)
        return batch, self._drawn(logits, batch.idx_mapping, batch.positions[: len(names)])

    def _drawn(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        sampler = self._runner.sampler
        settings = sampler.sampling_states.temperature.gpu, sampler.sampling_states.seeds.gpu
        modes = {"apply_temperature": False, "is_drafting": False, "use_fp64": sampler.use_fp64_gumbel}
        return gumbel_sample(logits, slots, *settings, positions, **modes)

    def _verify(
        self, logits: Tensor, _: None, fed: Tensor, positions: Tensor, starts: Tensor, slots: Tensor, *by_row: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """In place of vLLM's rejection sampling: the processed logits, each row's tokens, and how many stand."""
        sampler, (host_slots, token_slots, token_places, lengths) = self._runner.sampler, by_row
        logits = sampler.apply_sampling_params(
            logits, token_slots, slots, host_slots, positions, fed, token_places, lengths
        )
        places = starts[:-1, None] + torch.arange(self._longest + 1, device=starts.device)
        is_fed, places = places < starts[1:, None], places.clamp(max=len(logits) - 1)
        tokens = self._drawn(logits, token_slots, positions)[places]
        is_drafted = is_fed[:, 1:] & (self._runner.req_states.draft_tokens[slots] != _NO_TOKEN)
        counts = 1 + (is_drafted & (tokens[:, :-1] == fed[places[:, 1:]])).cumprod(1).sum(1).int()
        if sampler.trace_replay_state is not None:
            sampler.trace_replay_state.apply_trace_to_verified(tokens, counts, fed, starts, slots)
        return logits, tokens, counts


@functools.cache
def _watch_runners() -> None:
    initialize, prepare = GPUModelRunner.initialize_kv_cache, GPUModelRunner.prepare_inputs

    @functools.wraps(initialize)
    def initialize_kv_cache(runner: Any, *args: Any, **keywords: Any) -> Any:
        if isinstance(runner.speculator, Speculator):
            runner.speculator.attach(runner)
        return initialize(runner, *args, **keywords)

    @functools.wraps(prepare)
    def prepare_inputs(runner: Any, output: Any, *args: Any, **keywords: Any) -> Any:
        batch = prepare(runner, output, *args, **keywords)
        if isinstance(runner.speculator, Speculator):
            runner.speculator.lengths = getattr(output, "sfi_drafts", {})
            if batch.num_draft_tokens:
                batch.input_ids.clamp_(min=0)  # the places that a short draft leaves
        return batch

    GPUModelRunner.initialize_kv_cache, GPUModelRunner.prepare_inputs = initialize_kv_cache, prepare_inputs
