"""vLLM's entry point. It stands outside the package, so that a vLLM that does not choose SFI imports none of it."""

import functools
import importlib
import logging
from typing import Any

_log = logging.getLogger("vllm.sfi")
_PACKAGE = "sfi_compile.integrations.vllm"


def register() -> None:
    """Registers names, and hooks that do nothing unless SFI is chosen. That imports it, and checks vLLM's version."""
    try:
        _member()
        _register_cache_dtypes()
        _register_exact_mode()
        _watch_selection()
        _watch_engines()
        _watch_workers()
    except Exception as error:  # another version's registry, which must not stop those who do not want SFI
        _log.info("SFI cannot be chosen in this version of vLLM; it needs 0.35 or 0.36: %r", error)


def _member() -> Any:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if "SFI" not in AttentionBackendEnum.__members__:
        register_backend("SFI", f"{_PACKAGE}.backend.Backend")
        # A spawned worker unpickles vLLM's config before it loads any plug-in.
        AttentionBackendEnum["SFI"].__reduce_ex__ = lambda protocol: (_member, ())
    return AttentionBackendEnum["SFI"]


def _register_cache_dtypes() -> None:
    """To vLLM they are plain pages, whose size and content are the backend's business."""
    import torch
    from vllm.config.cache import is_known_kv_cache_dtype, register_kv_cache_dtype
    from vllm.v1.kv_cache_interface import KVQuantMode

    answers = {"torch_dtype": lambda self: torch.uint8, "quant_mode": lambda self: KVQuantMode.NONE}
    for name in ("k6v6", "k8v6"):
        if not is_known_kv_cache_dtype(name):
            register_kv_cache_dtype(name)(type(name, (), {"name": name, **answers}))


def _register_exact_mode() -> None:
    from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

    register_speculative_method("sfi", f"{_PACKAGE}.private.exact_config.ExactConfig")


def _is_sfi(backend: Any) -> bool:
    return getattr(backend, "name", None) == "SFI"


def _watch_selection() -> None:
    """Has vLLM choose each layer's dense backend as it would without SFI, which then extends that."""
    from vllm.v1.attention import selector

    select = selector._cached_get_attn_backend

    @functools.wraps(select)
    def select_for_sfi(backend: Any, attn_selector_config: Any, *args: Any, **keywords: Any) -> Any:
        def choose(backend: Any, layer: Any) -> Any:
            return select(backend, layer, *args, **keywords)

        if _is_sfi(backend):
            return importlib.import_module(f"{_PACKAGE}.backend").backend_for(choose, backend, attn_selector_config)
        return choose(backend, attn_selector_config)

    selector._cached_get_attn_backend = select_for_sfi


def _watch_engines() -> None:
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.engine.input_processor import InputProcessor

    def attach_after(owner: Any, method: str, module: str) -> None:
        usual = getattr(owner, method)

        @functools.wraps(usual)
        def attaching(instance: Any, *args: Any, **keywords: Any) -> Any:
            result = usual(instance, *args, **keywords)
            if _is_sfi(instance.vllm_config.attention_config.backend):
                importlib.import_module(f"{_PACKAGE}.{module}").attach(instance)
            return result

        setattr(owner, method, attaching)

    attach_after(EngineCore, "_initialize_kv_caches", "engine_core")
    attach_after(InputProcessor, "__init__", "private.front_end")


def _watch_workers() -> None:
    """Has each worker log if no layer has the backend, since nothing else of SFI's runs then."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    initialize = WorkerWrapperBase.initialize_from_config

    @functools.wraps(initialize)
    def initialize_from_config(worker: Any, *args: Any, **keywords: Any) -> Any:
        _tell_if_unused(worker.vllm_config)
        return initialize(worker, *args, **keywords)

    WorkerWrapperBase.initialize_from_config = initialize_from_config


def _tell_if_unused(config: Any) -> None:
    additional = config.additional_config if isinstance(config.additional_config, dict) else {}
    is_chosen = _is_sfi(config.attention_config.backend)
    layers = config.compilation_config.static_forward_context.values()
    if any(getattr(getattr(layer, "impl", None), "is_sfi", False) for layer in layers):
        return
    if is_chosen:
        message = "SFI is off, although it was chosen: no layer of this model takes the chosen attention backend."
        if isinstance(options := additional.get("sfi"), dict) and options.get("strict"):
            raise RuntimeError(message)
        _log.warning(message)
    elif "sfi" in additional:
        _log.warning("SFI is off, so its options do nothing. To turn it on, add --attention-backend SFI.")
