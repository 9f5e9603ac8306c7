"""Every name that is taken from vLLM, but for the entry point's. None of them is promised to outlast a version."""

import asyncio
import contextlib
import io
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from sfi_compile.integrations.vllm import OPTIONS_KEY, check_version, dense_dtype
from sfi_compile.kernels.common.step import BLOCK
from sfi_compile.runtime.prefill import WANTS_EVERY_POSITION

check_version()

# ruff: noqa: E402
from vllm import envs
from vllm.config import get_current_vllm_config, get_current_vllm_config_or_none
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.utils import extract_layer_index
from vllm.platforms import current_platform
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.utils import torch_utils
from vllm.v1.attention.backend import AttentionCGSupport, MultipleOf
from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
from vllm.v1.kv_cache_layout import KVCacheLayout

DENSE_BACKENDS = FlashAttentionBackend, TritonAttentionBackend
LAYOUTS = KVCacheLayout.LBNHC, KVCacheLayout.BLNHC  # a page is in one piece, with positions before heads
UNIFORM_GRAPHS, SINGLE_TOKEN_GRAPHS = AttentionCGSupport.UNIFORM_BATCH, AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
WHOLE_BLOCKS = MultipleOf(BLOCK)


def dense_backend() -> Any:
    """The dense backend to extend: FlashAttention where it can run the model that is being loaded."""
    if (config := get_current_vllm_config_or_none()) is None or not current_platform.is_cuda():
        return TritonAttentionBackend
    model, capability = config.model_config, current_platform.get_device_capability()
    fallback_reasons = FlashAttentionBackend.validate_configuration(
        head_size=model.get_head_size(), dtype=model.dtype, kv_cache_dtype=dense_dtype(config.cache_config.cache_dtype),
        block_size=None, use_mla=False, has_sink=False, use_sparse=False, use_mm_prefix=model.is_mm_prefix_lm,
        use_per_head_quant_scales=False, device_capability=capability, attn_type="decoder",
    )  # fmt: skip
    return TritonAttentionBackend if fallback_reasons else FlashAttentionBackend


class Engine:
    """What vLLM's config says."""

    def __init__(self, config: Any) -> None:
        self.config = config
        additional = config.additional_config
        self.options = additional.get(OPTIONS_KEY) if isinstance(additional, dict) else None
        self.slots: int = config.scheduler_config.max_num_seqs
        scheduler = config.scheduler_config
        self.most_tokens: int = min(scheduler.max_num_batched_tokens, scheduler.long_prefill_token_threshold or 2**31)
        self.drafts = config.speculative_config is not None
        self.most_drafts: int = config.num_speculative_tokens
        self.cache_dtype: str = config.cache_config.cache_dtype
        # The other workers of a tensor-parallel group would only repeat what this one logs.
        self.is_speaker = config.parallel_config.rank % config.parallel_config.tensor_parallel_size == 0

    @classmethod
    def loading(cls) -> "Engine":
        config = get_current_vllm_config()
        if config.parallel_config.use_ubatching:
            raise ValueError("SFI cannot run with microbatches. Leave out --enable-dbo and --ubatch-size.")
        if config.cache_config.kv_sharing_fast_prefill:
            raise ValueError("SFI cannot run with --kv-sharing-fast-prefill. Leave it out.")
        return cls(config)

    @property
    def longest(self) -> int:
        return self.config.model_config.max_model_len

    @property
    def last_layer(self) -> int:
        return self.config.model_config.get_total_num_hidden_layers() - 1

    @property
    def layers(self) -> list["Layer"]:
        """This worker's attention, in the order in which it was built."""
        modules = self.config.compilation_config.static_forward_context.values()
        return [Layer(module) for module in modules if isinstance(module, Attention)]

    @property
    def named_block_size(self) -> int | None:
        cache = self.config.cache_config
        return cache.block_size if cache.user_specified_block_size else None

    @property
    def has_codes(self) -> bool:
        return any(getattr(layer.impl, "key_bits", None) for layer in self.layers)

    @property
    def has_bidirectional_parts(self) -> bool:
        return self.config.model_config.is_mm_prefix_lm

    @property
    def prefill_oddity(self) -> str | None:
        """Why no request's prefill can be sampled."""
        model, drafts = self.config.model_config, self.config.speculative_config
        if model.runner_type == "pooling" or (drafts is not None and drafts.method == "extract_hidden_states"):
            return WANTS_EVERY_POSITION
        return "parts of this model's prompts attend in both directions" if self.has_bidirectional_parts else None

    def tokenizer(self) -> Any:
        tokenizer = cached_tokenizer_from_config(self.config.model_config)
        return getattr(tokenizer, "transformers_tokenizer", tokenizer)


@dataclass(frozen=True)
class Layer:
    module: Any

    @property
    def name(self) -> str:
        return self.module.layer_name

    @property
    def number(self) -> int:
        return extract_layer_index(self.name)

    @property
    def impl(self) -> Any:
        return self.module.impl

    @property
    def device(self) -> torch.device:
        return self.module._k_scale.device

    @property
    def dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        """The queries' dtype and the cache's."""
        is_fp8 = self.module.kv_cache_dtype.startswith("fp8")
        return self.module.act_dtype, current_platform.fp8_dtype() if is_fp8 else self.module.kv_cache_torch_dtype

    @property
    def slides(self) -> bool:
        return self.module.sliding_window is not None

    @property
    def heads_and_size(self) -> tuple[int, int]:
        return self.module.num_kv_heads, self.module.head_size

    @property
    def writes_own_cache(self) -> bool:
        return self.module.kv_cache_update_bypass

    @property
    def value_size(self) -> int:
        return self.module.head_size_v

    @property
    def shares_cache_of(self) -> str | None:
        return self.module.kv_sharing_target_layer_name

    @property
    def oddity(self) -> str | None:
        """What sets it apart from plain causal attention to the whole cache."""
        if self.module.is_draft_layer:
            return "it belongs to the draft model"
        if type(self.module) is not Attention or self.module.attn_type != "decoder":
            return f"it is not plain causal attention, but vLLM's {type(self.module).__name__}"
        return None if self.impl.alibi_slopes is None else "it adds ALiBi's biases"

    @property
    def scales(self) -> tuple[Tensor, ...]:
        """The scales of an FP8 cache's keys and values. Each has one element, or one for each head."""
        return (self.module._k_scale, self.module._v_scale) if self.module.kv_cache_dtype.startswith("fp8") else ()

    def take_query_rounding(self) -> Callable[[Tensor], Tensor] | None:
        """Takes away the rounding of queries that an FP8 cache needs for dense attention, for the caller to do."""
        rounding, self.module.query_quant = self.module.query_quant, None
        return rounding and (lambda query: rounding(query.flatten(1), self.module._q_scale)[0].view(query.shape))

    def set_cache_dtype(self, name: str) -> None:
        """Names its cache's dtype, for models that write to it themselves. vLLM is to allocate it as the model's."""
        self.module.kv_cache_dtype, self.module.kv_cache_torch_dtype = name, self.module.act_dtype

    def shape_pages(
        self, subclass: Callable[[Any], Any], shown: Callable[[Tensor], Tensor] = lambda pages: pages
    ) -> None:
        """Gives it a `subclass` of its backend that asks for other pages. All that reads its cache sees `shown`."""
        self.module.attn_backend, bind = subclass(self.module.attn_backend), self.module.bind_kv_cache
        self.module.bind_kv_cache = lambda pages: bind(shown(pages))


def with_position_bytes(spec: Any, count: int, keeps_own: bool = False) -> Any:
    """A cache's spec with so many bytes for each position and head, after its K and V if it `keeps_own`."""
    own = (spec.head_size + spec.head_size_v) * spec.dtype.itemsize
    return replace(spec, state_content_bytes=own * keeps_own + count)


def with_pages_within(spec: Any, position_bytes: int) -> Any:
    """A cache's spec whose pages take no more than at so many bytes a position. vLLM pads all to the largest."""
    size = spec.block_size
    while size % 32 == 0 and size * spec.page_size_bytes > spec.block_size**2 * position_bytes:
        size //= 2
    return replace(spec, block_size=size, page_size_padded=None)


def for_rows(
    metadata: Any, rows: slice, offsets: Tensor, lengths: Tensor, pages: Tensor, sizes: tuple[int, ...]
) -> Any:
    """A dense backend's metadata for those rows. `sizes` are their tokens, and the most tokens and length of one."""
    own = dict(zip(("num_actual_tokens", "max_query_len", "max_seq_len"), sizes, strict=True))
    causal = metadata.causal[rows] if isinstance(metadata.causal, Tensor) else metadata.causal
    return replace(with_lengths(metadata, lengths), query_start_loc=offsets, block_table=pages, causal=causal, **own)


def with_lengths(metadata: Any, lengths: Tensor) -> Any:
    """A dense backend's metadata. Its schedule was made for the old lengths."""
    return replace(metadata, seq_lens=lengths, scheduler_metadata=None)


def uploaded(array: np.ndarray, device: torch.device) -> Tensor:
    upload(array.astype(np.int32), target := torch.empty(array.shape, dtype=torch.int32, device=device))
    return target


def upload(array: np.ndarray, target: Tensor) -> None:
    """Copies the array to `target` without waiting for the device."""
    torch_utils.async_tensor_h2d(array, out=target)


def log_interval() -> float:
    return envs.VLLM_LOG_STATS_INTERVAL


def generate_load(url: str, model: str, prompts: list[list[int]], new_tokens: int, body: dict[str, Any]) -> Any:
    """The work of `vllm bench serve`, on token ids, for a server on this machine."""
    from vllm.benchmarks.datasets import SampleRequest
    from vllm.benchmarks.serve import TaskType, benchmark

    run = benchmark(
        task_type=TaskType.GENERATION, endpoint_type="openai", api_url=f"{url}/v1/completions", base_url=url,
        model_id=model, model_name=model, tokenizer=None, logprobs=None, ignore_eos=True, extra_body=body,
        input_requests=[SampleRequest(prompt, len(prompt), new_tokens) for prompt in prompts],
        request_rate=math.inf, burstiness=1.0, max_concurrency=None, num_warmups=0, ready_check_timeout_sec=0,
        selected_percentile_metrics=[], selected_percentiles=[], goodput_config_dict={},
        disable_tqdm=True, profile=False, lora_modules=None, extra_headers=None,
    )  # fmt: skip
    with contextlib.redirect_stdout(io.StringIO()), mock.patch.dict(os.environ, no_proxy="*"):
        return asyncio.run(run)
