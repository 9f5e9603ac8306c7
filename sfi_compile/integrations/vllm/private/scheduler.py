"""Wraps vLLM's engine core and its scheduler, which know the requests before any worker does."""

import functools
import weakref
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

from sfi_compile.integrations.vllm import OPTIONS_KEY, log, wants_dense
from sfi_compile.integrations.vllm.drafts import Planner
from sfi_compile.integrations.vllm.origins import Origins


def keep_apart(core: Any, origins: Origins) -> None:
    """Has each request meet only pages of its own origin: by its hashes, and by what a prefill server says of them."""
    preprocess = weakref.WeakMethod(core.preprocess_add_request)

    def preprocess_add_request(given: Any) -> Any:
        is_dense = wants_dense(given.sampling_params)
        if (salt := origins.salted(given.cache_salt, is_dense)) != given.cache_salt:
            given.cache_salt, given.block_hashes = salt, None
        request, wave = preprocess()(given)  # type: ignore[misc]
        request.sfi_origin, offer = origins.of(is_dense), request.kv_transfer_params or {}
        if offer.get("remote_block_ids") and offer.get(OPTIONS_KEY) != request.sfi_origin:
            text = "SFI prefills %s again, since the other server's pages have another format or other options."
            log.warning(text, request.request_id)
            if request.prefix_cache_hit_limit is None:
                request.prefix_cache_hit_limit = request.num_tokens  # with any limit, vLLM reads from no connector
        return request, wave

    core.preprocess_add_request = preprocess_add_request
    _name_origins()


@functools.cache
def _name_origins() -> None:
    finish = Scheduler._connector_finished

    @functools.wraps(finish)
    def _connector_finished(scheduler: Any, request: Any) -> Any:
        delays, offer = finish(scheduler, request)
        return delays, offer | {OPTIONS_KEY: request.sfi_origin} if offer and hasattr(request, "sfi_origin") else offer

    Scheduler._connector_finished = _connector_finished


def plan_drafts(core: Any, planner: Planner) -> None:
    """Has each step tell the speculator how long each request's next draft is to be."""
    _planners[id(core.vllm_config)] = planner
    weakref.finalize(core, _planners.pop, id(core.vllm_config), None)
    _watch_drafts()


_planners: dict[int, Planner] = {}  # by vLLM's config, since the scheduler does not exist yet


@functools.cache
def _watch_drafts() -> None:
    advance, update = Scheduler._update_after_schedule, Scheduler.update_from_output

    @functools.wraps(advance)
    def _update_after_schedule(scheduler: Any, output: Any) -> None:
        advance(scheduler, output)
        if (planner := _planners.get(id(scheduler.vllm_config))) is None:
            return
        for name in output.finished_req_ids:
            planner.forget(name)
        requests = [scheduler.requests[name] for name in output.num_scheduled_tokens]
        rows = {each.request_id: _row_of(each, scheduler) for each in requests if not each.is_prefill_chunk}
        output.num_spec_tokens_to_schedule, output.sfi_drafts = planner.plan({} if output.skip_drafts else rows)

    @functools.wraps(update)
    def update_from_output(scheduler: Any, output: Any, result: Any) -> Any:
        if (planner := _planners.get(id(scheduler.vllm_config))) is not None:
            drafted = result.num_verified_tokens_per_req or [0] * len(result.req_ids)
            for name, count, tokens in zip(result.req_ids, drafted, result.sampled_token_ids, strict=False):
                if tokens:
                    planner.note(name, count, len(tokens) - 1)
        return update(scheduler, output, result)

    Scheduler._update_after_schedule, Scheduler.update_from_output = _update_after_schedule, update_from_output


def _row_of(request: Any, scheduler: Any) -> tuple[int, int]:
    """Its length, which is too large by rejected drafts, and its longest draft."""
    length = request.num_computed_tokens
    room = min(scheduler.max_model_len - length - 2, request.max_tokens - request.num_output_tokens - 2)
    return length, 0 if wants_dense(request.sampling_params) else room
