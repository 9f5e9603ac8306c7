"""Wraps vLLM's model runner, since a backend is shown neither the requests nor whether a step is made up."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor
from vllm.forward_context import get_forward_context

from sfi_compile.integrations.vllm import wants_dense
from sfi_compile.integrations.vllm.private import Engine
from sfi_compile.integrations.vllm.requests import Requests


@dataclass
class Scheduled:
    """A step that serves requests, unlike those that vLLM makes up to measure and to capture. Arrays are by row."""

    requests: Requests
    slots: np.ndarray
    counts: np.ndarray  # of new tokens
    drafts: np.ndarray  # among those
    starts: np.ndarray  # of those in `tokens`
    is_prefilling: np.ndarray  # true at least once after a request takes a slot
    has_joined: np.ndarray  # as in `Requests.advance`
    most_lengths: np.ndarray  # too large by rejected drafts
    prompt_lengths: np.ndarray  # with the answer so far, after a preemption
    lengths: Tensor
    tokens: Tensor
    is_draft: bool = False  # one of exact mode's, which no scheduler sees
    is_plain: bool = False  # set where it is to replay the graph that has only vLLM's attention
    afterwards: list[Callable[[], None]] = field(default_factory=list)  # what to call once the model has run


_running = threading.local()
_requests = weakref.WeakKeyDictionary[Any, Requests]()


def scheduled() -> Scheduled | None:
    return getattr(_running, "step", None)


def forward_pass() -> Any:
    """An object that stands for the running forward pass. Each pass has another."""
    return get_forward_context()


def requests_of(runner: Any) -> Requests:
    if runner not in _requests:
        _requests[runner] = Requests(runner.max_num_reqs)
    return _requests[runner]


@contextlib.contextmanager
def drafting() -> Iterator[None]:
    _running.is_drafting = True
    try:
        yield
    finally:
        _running.is_drafting = False


def _scheduled_of(requests: Requests, batch: Any) -> Scheduled:
    slots, counts, drafts = batch.idx_mapping_np, batch.num_scheduled_tokens, batch.num_draft_tokens_per_req
    lengths = batch.seq_lens_cpu_upper_bound.numpy()[: len(slots)]
    return Scheduled(
        requests, slots, counts, drafts=np.zeros_like(counts) if drafts is None else drafts,
        starts=batch.query_start_loc_np, is_prefilling=batch.is_prefilling_np,
        has_joined=requests.advance(slots, batch.is_prefilling_np, lengths - counts, lengths),
        most_lengths=lengths, prompt_lengths=batch.prefill_len_np, lengths=batch.seq_lens, tokens=batch.input_ids,
        is_draft=getattr(_running, "is_drafting", False),
    )  # fmt: skip


@functools.cache
def watch_steps(prepare_layers: Callable[[Any], object]) -> None:
    """`prepare_layers` gets vLLM's config before that groups the layers, in case no pass has run by then."""
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    prepare, execute = GPUModelRunner.prepare_inputs, GPUModelRunner.execute_model
    add, finish = GPUModelRunner.add_requests, GPUModelRunner.finish_requests
    gather, has_codes = GPUModelRunner.gather_batch_req_state, weakref.WeakKeyDictionary[Any, bool]()
    initialize = GPUModelRunner.initialize_kv_cache

    @functools.wraps(initialize)
    def initialize_kv_cache(runner: Any, *args: Any, **keywords: Any) -> Any:
        prepare_layers(runner.vllm_config)
        return initialize(runner, *args, **keywords)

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
            requests_of(runner).add(runner.req_states.req_id_to_index[request.req_id], wants_dense(asked), scores)

    @functools.wraps(finish)
    def finish_requests(runner: Any, output: Any) -> None:
        slots = runner.req_states.req_id_to_index
        requests_of(runner).finish(slots[name] for name in output.finished_req_ids if name in slots)
        finish(runner, output)

    @functools.wraps(prepare)
    def prepare_inputs(runner: Any, *args: Any, **keywords: Any) -> Any:
        _running.step = _scheduled_of(requests_of(runner), batch := prepare(runner, *args, **keywords))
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
    GPUModelRunner.add_requests, GPUModelRunner.finish_requests = add_requests, finish_requests
    GPUModelRunner.gather_batch_req_state = gather_batch_req_state
    GPUModelRunner.initialize_kv_cache = initialize_kv_cache
