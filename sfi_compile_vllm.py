"""vLLM's entry point. It stands outside the package, so that a vLLM that does not choose SFI imports none of it."""

import logging
from typing import Any


def register() -> None:
    """Only the name. Choosing it imports the backend, which checks vLLM's version."""
    try:
        _member()
    except Exception as error:  # another version's registry, which must not stop those who do not want SFI
        logging.getLogger("vllm.sfi").info("SFI cannot be chosen in this version of vLLM; it needs 0.35: %r", error)


def _member() -> Any:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if "SFI" not in AttentionBackendEnum.__members__:
        register_backend("SFI", "sfi_compile.integrations.vllm.backend.Backend")
        # A spawned worker unpickles vLLM's config before it loads any plug-in.
        AttentionBackendEnum["SFI"].__reduce_ex__ = lambda protocol: (_member, ())
    return AttentionBackendEnum["SFI"]
