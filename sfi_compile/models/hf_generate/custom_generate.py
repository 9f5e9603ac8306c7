"""Turns `model.generate(..., custom_generate=sfi_compile.generate)` back into the call that the user made.

What transformers passes to a `custom_generate` would not do. Its rows are repeated, its settings have become processors
that the host must run, and the streamer and an assistant model are left out. So the call is read from the stack.
"""

import functools
import inspect
from collections.abc import Mapping
from types import FrameType
from typing import Any

from sfi_compile.models.hf_generate.offered_signature import is_in_transformers
from sfi_compile.models.hf_generate.streams import PastPrompt, end_stream
from sfi_compile.torch_private.modules import arguments_under_no_grad, calling_frames, parts_of


def users_call(generation_config: Any) -> tuple[Any, dict[str, Any]] | None:
    """The model and keywords of the `model.generate` that has prepared this config, if one has."""
    if generation_config is None:
        return None
    frames = list(calling_frames())[2:]  # from the one that has called `sfi_compile.generate`
    # A custom_generate that is a name gets the call as it was made, with nothing prepared.
    theirs = (
        each for each in frames if is_in_transformers(each, "generate") and callable(each.f_locals["custom_generate"])
    )
    frame = next((each for each in theirs if each.f_locals["generation_config"] is generation_config), None)
    if frame is None:
        return None
    try:
        if frame is not frames[0]:
            raise ValueError(
                "custom_generate must be sfi_compile.generate itself, or a functools.partial of it. "
                "What another function changes on the way would be lost."
            )
        return _adapted(frame.f_locals["self"], frames), _keywords_of(frame)
    except BaseException:
        end_stream(frame.f_locals["streamer"])
        raise


def _keywords_of(frame: FrameType) -> dict[str, Any]:
    function, args, given = arguments_under_no_grad(frame)
    given = dict(zip(list(inspect.signature(function).parameters)[1:], args[1:], strict=False)) | given
    keywords, prepared = direct_keywords(given), frame.f_locals
    if all(keywords.get(name) is None for name in ("inputs", "input_ids", "inputs_embeds")):
        keywords["input_ids"] = prepared["inputs_tensor"]  # the token that begins a text
    config = prepared["generation_config"]
    limits = config.max_new_tokens, keywords.get("max_new_tokens"), keywords.get("max_length")
    if prepared["has_default_max_length"] and all(each is None for each in limits):
        # transformers has announced its own default.
        keywords["max_new_tokens"] = config.max_length - prepared["input_ids"].shape[1]
    if given.get("streamer") is not None:
        keywords["streamer"] = PastPrompt(given["streamer"])
    _free_unused_cache(prepared["model_kwargs"], given)
    return keywords


def direct_keywords(given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `model.generate`, over those that a partial `custom_generate` holds."""
    function = given["custom_generate"]
    bound = function.keywords if isinstance(function, functools.partial) else {}
    named = {name: value for name, value in given.items() if value is not None or name not in bound}
    return {**bound, **named, "custom_generate": None}


def _free_unused_cache(prepared: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """transformers' cache is empty, unless a config asks for a static one and for chunks. It is then allocated."""
    from sfi_compile.models.hf_generate.output import CACHE_KEY

    cache: Any = prepared.get(CACHE_KEY)
    if cache is not given.get(CACHE_KEY) and hasattr(cache, "layers"):
        cache.layers.clear()


def _adapted(model: Any, frames: list[FrameType]) -> Any:
    """The PEFT model whose `generate` has called this one's, if any. It may add positions to the prompt."""
    owners: list[Any] = [each.f_locals.get("self") for each in frames if each.f_code.co_name == "generate"]
    wrappers = (each for each in owners if hasattr(type(each), "get_base_model") and each.get_base_model() is model)
    if (wrapper := next(wrappers, None)) is None:
        return model
    # PEFT has made hooks of the keyword, which go by the rows of the whole batch.
    hooks = (hook for module in model.modules() for hook in parts_of(module)[3])
    if any("adapter_names" in getattr(hook, "keywords", ()) for hook in hooks):
        raise ValueError("sfi_compile.generate does not support the argument 'adapter_names'.")
    return wrapper
