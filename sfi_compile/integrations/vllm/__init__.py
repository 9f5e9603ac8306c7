"""SFI as an attention backend of vLLM. docs/serving.md is its manual. This file needs no vLLM."""

import json
import logging
import sys
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from sfi_compile.config import LOW_BIT_DTYPES, Config, as_config

NAME, OPTIONS_KEY = "SFI", "sfi"  # in vLLM's `attention_backend`; in `additional_config`, and a request's `vllm_xargs`
VERSIONS = "0.35", "0.36"
EXACT = {"method": "sfi", "num_speculative_tokens": 8}  # the `speculative_config` of exact mode
# Without these, vLLM reports its use, looks for its own address on the network, and has its workers listen there.
PRIVATE_ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
PRIVATE_ENVIRONMENT |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
log = logging.getLogger("vllm.sfi")  # under vLLM's, whose handlers and level it shares


def check_version() -> None:
    needs = f"Serving needs vLLM {' or '.join(VERSIONS)}"
    advice = 'Install it with: pip install ".[vllm]", in the folder of sfi-compile.'
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise ValueError(f"{needs}, which is not installed. {advice}") from None
    if ".".join(version.split(".")[:2]) not in VERSIONS:
        raise ValueError(f"{needs}, but {version} is installed. {advice}")


def config_of(options: Any) -> Config:
    """The Config for the `options` that vLLM's config holds for SFI."""
    options = _as_dict(options)
    if "compiler" in options:
        raise ValueError("compiler is not an option in vLLM, which compiles the model itself.")
    if not isinstance(options.get("selector"), str | None):
        raise ValueError("In vLLM, selector must be 'paper'.")
    # The paper's packed copies would take their room for each of vLLM's slots, and the results are the same.
    return as_config({"layout": "indexed"} | options if options.get("preset") == "paper" else options)


def wants_dense(sampling: Any) -> bool:
    """Whether a request with those sampling parameters, if any, asks for dense attention."""
    value = (getattr(sampling, "extra_args", None) or {}).get(OPTIONS_KEY, "default")
    if value not in ("default", "dense"):
        raise ValueError(f"A request's {OPTIONS_KEY!r} must be 'dense' or 'default', not {value!r}.")
    return value == "dense"


def dense_dtype(cache_dtype: Any) -> Any:
    """The `kv_cache_dtype` that vLLM's dense attention is to see."""
    return "auto" if cache_dtype in LOW_BIT_DTYPES else cache_dtype


def _as_dict(options: Any) -> dict[str, Any]:
    if options is not None and not isinstance(options, Mapping):
        raise ValueError(f"additional_config[{OPTIONS_KEY!r}] must be a dict of SFI's options, not {options!r}.")
    return dict(options or {})


def serve_command(flags: list[str]) -> list[str]:
    return [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *flags]


def exact_flags() -> list[str]:
    return ["--speculative-config", json.dumps(EXACT)]


def choosing_flags(options: Mapping[str, Any], others: Mapping[str, Any] | None = None) -> list[str]:
    """The flags that choose SFI, and keep the `others` of `additional_config`. vLLM merges only dotted flags."""
    others = dict(others or {})
    options = _as_dict(others.pop(OPTIONS_KEY, None)) | dict(options)
    config_of(options)
    entries = {**others, OPTIONS_KEY: options}.items()
    return ["--attention-backend", NAME, *(f"--additional-config.{key}={json.dumps(value)}" for key, value in entries)]
