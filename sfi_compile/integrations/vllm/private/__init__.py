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

from sfi_compile.integrations.vllm import EXACT, OPTIONS_KEY, check_version
from sfi_compile.kernels.common.step import BLOCK
from sfi_compile.runtime.prefill import WANTS_EVERY_POSITION

check_version()

# ruff: noqa: E402
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.device_allocator import get_mem_allocator_instance
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.utils import extract_layer_index
from vllm.platforms import current_platform
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.utils import torch_utils
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, AttentionImpl, MultipleOf
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_layout import KVCacheLayout

BackendBase: Any = AttentionBackend
# These keep no plan in their builder, so they can attend several times in a step.
PLANLESS_BACKENDS = AttentionBackendEnum.FLASH_ATTN, AttentionBackendEnum.TRITON_ATTN
LAYOUTS = KVCacheLayout.LBNHC, KVCacheLayout.BLNHC, KVCacheLayout.LBHNC, KVCacheLayout.BLHNC  # a page is in one piece
PASSES_BOTH_QUERIES = hasattr(AttentionImpl, "requires_unquantized_query")  # with an FP8 cache; since 0.36
UNIFORM_GRAPHS, SINGLE_TOKEN_GRAPHS = AttentionCGSupport.UNIFORM_BATCH, AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
WHOLE_BLOCKS, SKETCH_PAGES = MultipleOf(BLOCK), MultipleOf(16)
# These move whole pages, which they find by vLLM's hashes, or by what the prefill server's answer says.
_CONNECTORS = "OffloadingConnector", "NixlConnector", "NixlPullConnector"


class Engine:
    """What vLLM's config says."""

    def __init__(self, config: Any) -> None:
        self.config = config
        additional = config.additional_config
        self.options = additional.get(OPTIONS_KEY) if isinstance(additional, dict) else None
        self.slots: int = config.scheduler_config.max_num_seqs
        scheduler = config.scheduler_config
        self.most_tokens: int = min(scheduler.max_num_batched_tokens, scheduler.long_prefill_token_threshold or 2**31)
        self.is_exact = getattr(config.speculative_config, "custom_method", None) == EXACT["method"]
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
        if unknown := [name for name in cls(config).connectors if name not in _CONNECTORS]:
            problem = (
                f"SFI cannot run with the KV connector {unknown[0]}, which could take one kind of page for another"
            )
            raise ValueError(f"{problem}. Use {' or '.join(_CONNECTORS[:2])}.")
        return cls(config)

    @property
    def connectors(self) -> list[str]:
        """The KV connectors' names, with those that a MultiConnector holds in place of its own."""
        transfer = self.config.kv_transfer_config
        if transfer is None or not transfer.is_kv_transfer_instance:
            return []
        if transfer.kv_connector != "MultiConnector":
            return [transfer.kv_connector]
        return [each.get("kv_connector") for each in transfer.kv_connector_extra_config.get("connectors", ())]

    @property
    def has_dummy_weights(self) -> bool:
        return self.config.load_config.load_format == "dummy"

    @property
    def step_widths(self) -> list[int]:
        """The tokens a row in the steps that have CUDA graphs."""
        return sorted(self.config.get_decode_cudagraph_query_lens(self.config.uniform_decode_query_len))

    @property
    def page_layout(self) -> tuple[Any, ...]:
        cache, parallel = self.config.cache_config, self.config.parallel_config
        sizes = cache.block_size, parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        return *sizes, cache.get_resolved_kv_cache_layout().name

    def sleeping_pool(self) -> contextlib.AbstractContextManager[None]:
        """What is allocated in this moves to the host while vLLM sleeps, and returns to the same addresses."""
        if not self.config.model_config.enable_cumem_allocator:
            return contextlib.nullcontext()
        return get_mem_allocator_instance().use_memory_pool(tag="runtime")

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
    def oddity(self) -> str | None:
        """Why no layer can run SFI."""
        method = getattr(self.config.speculative_config, "method", None)
        is_diffusion = self.config.model_config.is_diffusion or method in ("single_forward", "double_forward")
        return "the model writes blocks of tokens that are not causal" if is_diffusion else None

    @property
    def prefill_oddity(self) -> str | None:
        """Why no request's prefill can be sampled."""
        model, drafts = self.config.model_config, self.config.speculative_config
        if model.runner_type == "pooling" or (drafts is not None and drafts.method == "extract_hidden_states"):
            return WANTS_EVERY_POSITION
        if self.is_exact:
            return "exact mode gives the dense model's answer"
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
        return None if self.impl.given.alibi_slopes is None else "it adds ALiBi's biases"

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

    def extend_backend(self, subclass: Callable[[Any], Any]) -> None:
        self.module.attn_backend = subclass(self.module.attn_backend)

    def show_pages(self, shown: Callable[[Tensor], Tensor]) -> None:
        """Has all that reads its cache see `shown` of it, but for connectors."""
        bind = self.module.bind_kv_cache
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


def for_rows(step: Any, rows: np.ndarray, picked: Tensor | slice, tokens: Tensor | slice, **others: Any) -> Any:
    """What a dense backend's builder takes, for some of a step's rows. `picked` is their index on the device."""
    counts, lengths = np.diff(step.query_start_loc_cpu.numpy())[rows], step.seq_lens_cpu_upper_bound[rows]
    starts, images = np.concatenate([[0], counts.cumsum()], dtype=np.int32), step.mm_req_doc_ranges
    own = {
        "query_start_loc": uploaded(starts, step.seq_lens.device), "query_start_loc_cpu": torch.from_numpy(starts),
        "num_reqs": len(rows), "num_actual_tokens": int(starts[-1]), "max_query_len": int(counts.max()),
        "seq_lens": step.seq_lens[picked], "seq_lens_cpu_upper_bound": lengths, "max_seq_len": int(lengths.max()),
        "block_table_tensor": step.block_table_tensor[picked], "slot_mapping": step.slot_mapping[tokens],
        "causal": step.causal[picked] if isinstance(step.causal, Tensor) else step.causal,
        "mm_req_doc_ranges": images and {new: images.get(old, []) for new, old in enumerate(rows.tolist())},
    }  # fmt: skip
    for name, index in {"positions": tokens, "is_prefilling": rows, "req_idx": rows}.items():
        if (whole := getattr(step, name)) is not None:  # each kind of model fills in its own choice of these
            own[name] = whole[index]
    return type(step)(**own | others)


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
