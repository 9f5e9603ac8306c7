"""vLLM's own CPU platform, less what needs its CPU build, and with a free choice of attention backend."""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.cuda.get_device_capability = lambda device=None: (9, 0)  # the cache's write asks, to choose its tile


class Platform(CpuPlatform):
    def is_sleep_mode_available(self):
        return True

    is_cumem_allocator_available = is_sleep_mode_available

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def register_triton_kernel_overrides(cls):
        from vllm.v1.attention.ops import triton_reshape_and_cache_flash as write
        from vllm.v1.sample.ops import topk_topp_sampler

        topk_topp_sampler.HAS_TRITON = False  # the interpreter cannot run that kernel
        topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch
        write._is_supported_kv_cache_dtype = lambda dtype: True  # the interpreter can write FP8 too

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        backend = (selected_backend or AttentionBackendEnum.TRITON_ATTN).get_class()
        if objections := backend.validate_configuration(device_capability=None, **attn_selector_config._asdict()):
            raise ValueError(f"Selected backend {selected_backend} is not valid: {objections}")
        return f"{backend.__module__}.{backend.__qualname__}"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        is_async = vllm_config.scheduler_config.async_scheduling
        executor = vllm_config.parallel_config.distributed_executor_backend
        super().check_and_update_config(vllm_config)
        # As on a GPU.
        vllm_config.scheduler_config.async_scheduling = is_async
        vllm_config.parallel_config.distributed_executor_backend = executor
        vllm_config.compilation_config.custom_ops = ["none"]
