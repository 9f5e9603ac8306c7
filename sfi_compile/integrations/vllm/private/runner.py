"""Wraps vLLM's model runner, since a backend is shown neither the tokens nor whether a step is made up."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from vllm.forward_context import get_forward_context

from sfi_compile.integrations.vllm.private import Engine


class Scheduled(NamedTuple):
    """A step that serves requests, unlike those that vLLM makes up to measure and to capture. Arrays are by row."""

    slots: np.ndarray
    counts: np.ndarray  # of new tokens
    starts: np.ndarray  # of those in `tokens`
    is_prefilling: np.ndarray  # true at least once after a request takes a slot
    has_joined: np.ndarray  # the request has taken its slot since its last step
    most_lengths: np.ndarray  # too large by rejected drafts
    prompt_lengths: np.ndarray  # with the answer so far, after a preemption
    scores_prompt: list[bool | None]  # the request asks for its prompt's log-probabilities
    lengths: Tensor
    tokens: Tensor
    afterwards: list[Callable[[], None]]  # what to call once the model has run


_running = threading.local()


def scheduled() -> Scheduled | None:
    return getattr(_running, "step", None)


def forward_pass() -> Any:
    """An object that stands for the running forward pass. Each pass has another."""
    return get_forward_context()


@functools.cache
def watch_steps() -> None:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    prepare, execute = GPUModelRunner.prepare_inputs, GPUModelRunner.execute_model
    add, scoring = GPUModelRunner.add_requests, weakref.WeakKeyDictionary[Any, dict[int, bool]]()
    gather = GPUModelRunner.gather_batch_req_state
    joined, has_codes = weakref.WeakKeyDictionary[Any, set[int]](), weakref.WeakKeyDictionary[Any, bool]()

    @functools.wraps(gather)
    def gather_batch_req_state(runner: Any, *args: Any, **keywords: Any) -> Any:
        """On codes, a prompt's lone last token is prefill too, which no decode graph holds."""
        state, uniform_count = gather(runner, *args, **keywords)
        if runner not in has_codes:
            has_codes[runner] = Engine(runner.vllm_config).has_codes
        if has_codes[runner] and state is not None and state.has_prefill:
            return state._replace(decode_graph_eligible=False), None
        return state, uniform_count

    @functools.wraps(add)
    def add_requests(runner: Any, output: Any) -> None:
        add(runner, output)
        for request in output.scheduled_new_reqs:
            asked = request.sampling_params
            scores = asked is None or asked.prompt_logprobs is not None or asked.prompt_logprob_token_ids is not None
            scoring.setdefault(runner, {})[slot := runner.req_states.req_id_to_index[request.req_id]] = scores
            joined.setdefault(runner, set()).add(slot)

    @functools.wraps(prepare)
    def prepare_inputs(runner: Any, *args: Any, **keywords: Any) -> Any:
        batch, scores = prepare(runner, *args, **keywords), scoring.get(runner, {})
        _running.step = Scheduled(
            slots=batch.idx_mapping_np, counts=batch.num_scheduled_tokens, starts=batch.query_start_loc_np,
            is_prefilling=batch.is_prefilling_np, most_lengths=batch.seq_lens_cpu_upper_bound.numpy(),
            prompt_lengths=batch.prefill_len_np, scores_prompt=[*map(scores.get, batch.idx_mapping_np.tolist())],
            has_joined=np.isin(batch.idx_mapping_np, list(joined.pop(runner, ()))),
            lengths=batch.seq_lens, tokens=batch.input_ids, afterwards=[],
        )  # fmt: skip
        return batch

    @functools.wraps(execute)
    def execute_model(*args: Any, **keywords: Any) -> Any:
        try:
            output = execute(*args, **keywords)
            step = scheduled()
            for call in step.afterwards if step else ():
                call()
            return output
        finally:
            _running.step = None

    GPUModelRunner.prepare_inputs, GPUModelRunner.execute_model = prepare_inputs, execute_model
    GPUModelRunner.add_requests, GPUModelRunner.gather_batch_req_state = add_requests, gather_batch_req_state
