"""`generate` for a module that `torch.compile` has wrapped.

The wrapper would forward `generate` to the uncompiled model, which never reaches the backend.
"""

import copy
import functools
import inspect
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from sfi_compile.backend.lowering import collecting_after_compile
from sfi_compile.backend.masks import StepMasks, has_plain_masks
from sfi_compile.checks import SFIWarning
from sfi_compile.runtime.notices import notices_for, sightings
from sfi_compile.torch_private import replace_child, stand_in

ASSISTED = "Assisted decoding feeds several tokens a step, so SFI runs dense."
_CACHE_ARGUMENTS = ("past_key_values", "cache")


def make_generate(
    model: Any, compiled_call: Callable[..., Any], compile_module: Callable[[nn.Module], Callable[..., Any]]
) -> Callable[..., Any]:
    compile_inner = functools.cache(compile_module)

    @functools.wraps(model.generate)
    def generate(*args: Any, **kwargs: Any) -> Any:
        routers, sighted = [_Router(model, compiled_call)], sightings.count
        # A stand-in, so that the user's model is not changed even for a moment.
        routed = _routed(model, routers[0])
        # A wrapper, such as an adapter's, leaves generating to the transformers model inside it.
        if path := next((name for name, module in model.named_modules() if _is_transformers(module)), ""):
            inner = model.get_submodule(path)
            routers.append(_Router(inner, compile_inner(inner)))
            _put_in(routed, path.split("."), _routed(inner, routers[1]))
        with collecting_after_compile():
            result = routed.generate(*args, **kwargs)
        is_strict = getattr(getattr(compiled_call, "sfi_options", None), "strict", False)
        _warn_if_dense(model, routers, sightings.count > sighted, is_strict)
        return result

    return generate


def _is_transformers(module: nn.Module) -> bool:
    generation = sys.modules.get("transformers.generation.utils")
    return generation is not None and isinstance(module, generation.GenerationMixin)


def _routed(model: Any, router: "_Router") -> Any:
    routed = stand_in(model, router)
    if not _is_transformers(model):
        return routed
    if has_plain_masks(model):
        routed.create_masks_for_generate = StepMasks()
    # Weakly, or the stand-in would be a cycle, and keep the cache that transformers leaves on it.
    own, stand_in_of = vars(model).get("generate"), weakref.ref(routed)

    def generate(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _prepare_transformers_call(model, args, kwargs)
        router.calls = 0
        return own(*args, **kwargs) if own else type(model).generate(stand_in_of(), *args, **kwargs)

    routed.generate = generate
    return routed


def _put_in(holder: Any, path: list[str], module: nn.Module) -> None:
    """Into a stand-in, by way of stand-ins for the modules in between."""
    name, *rest = path
    child = stand_in(getattr(holder, name), None) if rest else module
    replace_child(holder, name, child)
    if rest:
        _put_in(child, rest, module)


def _warn_if_dense(model: Any, routers: list["_Router"], has_seen_attention: bool, is_strict: bool) -> None:
    decode_calls = sum(router.decode_calls for router in routers)
    if decode_calls and not has_seen_attention:
        notices_for(next(model.parameters(), model)).sees_no_attention(is_strict)
    if any(router.is_assisted for router in routers):
        warnings.warn(ASSISTED, SFIWarning, stacklevel=3)
    elif not decode_calls and sum(router.calls for router in routers) != 1:
        message = "generate() made no one-token call to the compiled module, so it ran dense. SFI needs use_cache=True."
        warnings.warn(message, SFIWarning, stacklevel=3)


class _Router:
    """Sends decode steps to the compiled model. Prefill is dense anyway, and not worth compiling for each length."""

    def __init__(self, model: nn.Module, compiled_call: Callable[..., Any]) -> None:
        self._model = model
        self._compiled_call = compiled_call
        self.calls = self.decode_calls = 0
        self.is_assisted = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named = (kwargs.get(name) for name in ("decoder_input_ids", "input_ids", "inputs_embeds"))
        tokens = next((value for value in (*named, *args) if value is not None), None)
        # The first call of a transformers model is prefill even if the prompt is one token.
        is_decode = self.calls > 0 and tuple(getattr(tokens, "shape", ()))[1:2] in ((1,), ())
        self.is_assisted |= not is_decode and is_verifying_drafts()
        self.calls += 1
        self.decode_calls += is_decode
        return (self._compiled_call if is_decode else self._model)(*args, **kwargs)


def is_verifying_drafts() -> bool:
    """True inside transformers' assisted decoding, whose calls a graph cannot tell from prefill."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name not in ("_sample", "_assisted_decoding"):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name == "_assisted_decoding"


def _prepare_transformers_call(model: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    names = list(inspect.signature(model.generate).parameters)
    args, kwargs = args[:1], dict(zip(names[1:], args[1:], strict=False)) | kwargs
    given = kwargs.get("generation_config")

    def setting(name: str) -> Any:
        values = (kwargs.get(name), getattr(given, name, None), getattr(model.generation_config, name, None))
        return next((value for value in values if value is not None), None)

    prompts = (*args[:1], *(kwargs.get(name) for name in ("inputs", "input_ids", "inputs_embeds")))
    prompt = next((value for value in prompts if value is not None), None)
    # Past a learned position table a model fails with an index error, which on a GPU ends the process.
    if prompt is not None and not model.config.is_encoder_decoder and not rope_parameters(model.config):
        check_prompt_length(model.config, prompt.shape[1])

    overrides: dict[str, Any] = {"disable_compile": True}
    chose_cache = any(setting(name) is not None for name in (*_CACHE_ARGUMENTS, "cache_implementation"))
    drafts = setting("assistant_model") is not None or setting("prompt_lookup_num_tokens")
    is_plain = setting("use_cache") is not False and (setting("num_beams") or 1) == 1 and not drafts
    if model.device.type == "cuda" and not chose_cache and is_plain and getattr(model, "_can_compile_fullgraph", False):
        overrides["cache_implementation"] = "static"
    if given is None:
        return args, {**kwargs, **overrides}
    # transformers deprecates mixing a generation config with keywords.
    merged = copy.deepcopy(given)
    merged.update(**overrides)
    return args, {**kwargs, "generation_config": merged}


def position_limit(model_config: Any) -> int | None:
    """The most positions that a transformers model is made for."""
    limit = getattr(model_config.get_text_config(decoder=True), "max_position_embeddings", None)
    rope = rope_parameters(model_config)
    if limit and rope.get("factor"):
        return max(limit, int(rope.get("original_max_position_embeddings", limit) * rope["factor"]))
    return limit


def check_prompt_length(model_config: Any, length: int) -> None:
    limit = position_limit(model_config)
    if limit and length > limit:
        raise ValueError(f"The prompt has {length} tokens, but the model allows at most {limit}.")


def room_after(model_config: Any, length: int) -> int | None:
    """How many tokens can follow a prompt, which must fit. The last is never fed back, so it needs no position."""
    check_prompt_length(model_config, length)
    limit = position_limit(model_config)
    return limit + 1 - length if limit else None


def cache_argument(model: Any) -> str:
    """What the model's forward calls its cache, which transformers has renamed."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def rope_parameters(model_config: Any) -> dict[str, Any]:
    return getattr(model_config.get_text_config(decoder=True), "rope_parameters", None) or {}
