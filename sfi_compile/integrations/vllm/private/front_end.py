"""Wraps vLLM's front end, which checks each request and serves /metrics."""

import functools
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.v1.engine.async_llm import AsyncLLM

from sfi_compile.integrations.vllm import NAME, wants_dense
from sfi_compile.integrations.vllm.metrics import Metrics


def attach(processor: Any) -> None:
    """For the input processor of an engine that has SFI."""
    validate = processor._validate_params

    def _validate_params(sampling: Any, *args: Any, **keywords: Any) -> Any:
        try:
            wants_dense(sampling)
        except ValueError as error:
            raise VLLMValidationError(str(error), parameter="vllm_xargs") from None
        return validate(sampling, *args, **keywords)

    processor._validate_params = _validate_params
    _fetch_metrics()


@functools.cache
def _fetch_metrics() -> None:
    """Each time that vLLM logs its own. Every count is fetched once, whichever of several API servers asks."""
    log, metrics = AsyncLLM.do_log_stats, functools.cache(Metrics)

    @functools.wraps(log)
    async def do_log_stats(llm: Any) -> None:
        await log(llm)
        if getattr(llm.vllm_config.attention_config.backend, "name", None) == NAME:
            growths = await llm.engine_core.call_utility_all_async("sfi_growth")
            for engine, growth in zip(llm.engine_core.engine_ranks_managed, growths, strict=True):
                metrics().add(llm.model_config.served_model_name, engine, growth)

    AsyncLLM.do_log_stats = do_log_stats
