"""`generate` and its kin, for a module that `torch.compile` has wrapped.

The wrapper would forward `generate` to the uncompiled model, which never reaches the backend.
"""

import copy
import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn

from sfi_compile.config import OPTION_NAMES, Config, misplaced_option
from sfi_compile.garbage import collecting_after_compile
from sfi_compile.models.config import CACHE_NAMES, check_prompt_length, rope_variants
from sfi_compile.models.features.compressed import unpack
from sfi_compile.models.features.experts import experts_for_decoding
from sfi_compile.models.hf_generate.custom_generate import direct_keywords
from sfi_compile.models.hf_generate.dense_loops import CONTINUOUS, dense_loop, tell_of_dense_loop
from sfi_compile.models.hf_generate.late_stop import stopping_late
from sfi_compile.models.hf_generate.masks import StepMasks, has_plain_masks
from sfi_compile.models.hf_generate.offered_signature import is_offered
from sfi_compile.models.hf_generate.own_cache import refuse_own_cache
from sfi_compile.models.hf_generate.prefill import run_prefill
from sfi_compile.models.hf_generate.streams import end_stream
from sfi_compile.runtime.notices import notices_for, sightings
from sfi_compile.torch_private.modules import stand_in, with_replaced

_CONTINUOUS_BATCHING = ("generate_batch", "init_continuous_batching", "continuous_batching_context_manager")
_OWN_CODE = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "custom_generate", "assistant_model")


def make_methods(
    model: Any, compiled_call: Callable[..., Any], compile_module: Callable[[nn.Module], Callable[..., Any]]
) -> dict[str, Callable[..., Any]]:
    def has_method(name: str) -> bool:
        return callable(method := getattr(model, name, None)) and not isinstance(method, nn.Module)

    is_strict = getattr(getattr(compiled_call, "sfi_options", None), "strict", False)
    batching = filter(has_method, _CONTINUOUS_BATCHING if any(map(_is_transformers, model.modules())) else ())
    methods = {name: _known_to_be_dense(getattr(model, name), is_strict) for name in batching}
    if has_method("generate"):
        methods["generate"] = _make_generate(model, compiled_call, compile_module, is_strict)
    return methods


def generating_part(model: nn.Module) -> nn.Module | None:
    """The transformers model that a wrapper, such as an adapter's, leaves generating to."""
    path = _generating_path(model)
    return model.get_submodule(path) if path and hasattr(model, "generate") else None


def _generating_path(model: nn.Module) -> str:
    return next((name for name, module in model.named_modules() if _is_transformers(module)), "")


def _known_to_be_dense(method: Callable[..., Any], is_strict: bool) -> Callable[..., Any]:
    @functools.wraps(method)
    def run(*args: Any, **kwargs: Any) -> Any:
        tell_of_dense_loop(CONTINUOUS, is_strict)
        return method(*args, **kwargs)

    return run


def _make_generate(
    model: Any,
    compiled_call: Callable[..., Any],
    compile_module: Callable[[nn.Module], Callable[..., Any]],
    is_strict: bool,
) -> Callable[..., Any]:
    compile_inner = functools.cache(compile_module)

    @functools.wraps(model.generate)
    def generate(*args: Any, **kwargs: Any) -> Any:
        if is_offered(kwargs.get("custom_generate")):  # Our own loop compiles for itself, and needs only the options.
            if direct_keywords(kwargs).get("options") is None:
                kwargs["options"] = getattr(compiled_call, "sfi_options", None)
            return model.generate(*args, **kwargs)
        unpack(model)
        decoding, sighted = ExitStack(), sightings.count
        routers = [_Router(model, compiled_call, decoding, is_strict)]
        # In a stand-in, so that the user's model is not changed even for a moment.
        replaced = {}
        if path := _generating_path(model):
            inner = model.get_submodule(path)
            routers.append(_Router(inner, compile_inner(inner), decoding, is_strict))
            replaced[path] = _routed(inner, routers[1])
        routed = _routed(with_replaced(model, replaced), routers[0])
        try:
            refuse_own_cache(kwargs)
            with collecting_after_compile(), decoding:
                result = routed.generate(*args, **kwargs)
        except BaseException:
            end_stream(kwargs.get("streamer"))
            raise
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
        # A user's own code may keep state, so it never sees a step that is then taken back.
        with stopping_late(not own and all(kwargs.get(name) in (None, []) for name in _OWN_CODE)):
            return own(*args, **kwargs) if own else type(model).generate(stand_in_of(), *args, **kwargs)

    routed.generate = generate
    return routed


def _warn_if_dense(model: Any, routers: list["_Router"], has_seen_attention: bool, is_strict: bool) -> None:
    decode_calls = sum(router.decode_calls for router in routers)
    if decode_calls and not has_seen_attention:
        notices_for(next(model.parameters(), model)).sees_no_attention(is_strict)
    is_told = any(router.is_in_dense_loop for router in routers)
    if not is_told and not decode_calls and sum(router.calls for router in routers) != 1:
        tell_of_dense_loop("generate() made no one-token call to the compiled module", is_strict)


class _Router:
    """Sends decode steps to the compiled model. Prefill is not worth compiling for each length."""

    def __init__(
        self, model: nn.Module, compiled_call: Callable[..., Any], decoding: ExitStack, is_strict: bool
    ) -> None:
        self._model, self._compiled_call, self._is_strict = model, compiled_call, is_strict
        self._decoding = decoding  # is closed when `generate` returns
        self.calls = self.decode_calls = 0
        self.is_in_dense_loop = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named = (kwargs.get(name) for name in ("decoder_input_ids", "input_ids", "inputs_embeds"))
        tokens = next((value for value in (*named, *args) if value is not None), None)
        # The first call of a transformers model is prefill even if the prompt is one token.
        is_decode = self.calls > 0 and tuple(getattr(tokens, "shape", ()))[1:2] in ((1,), ())
        if not is_decode and not self.is_in_dense_loop and (reason := dense_loop()):
            self.is_in_dense_loop = True
            tell_of_dense_loop(reason, self._is_strict)
        # Such a loop feeds one token now and then, but its output must not depend on that.
        is_decode &= not self.is_in_dense_loop
        if is_decode and not self.decode_calls and _is_transformers(self._model):
            self._decoding.enter_context(experts_for_decoding(self._model))
        self.calls += 1
        self.decode_calls += is_decode
        if is_decode:
            return self._compiled_call(*args, **kwargs)
        config: Config | None = getattr(self._compiled_call, "sfi_options", None)
        if config is None or tokens is None or self.is_in_dense_loop or not _is_transformers(self._model):
            return self._model(*args, **kwargs)
        return run_prefill(self._model, config, tokens, kwargs, lambda: self._model(*args, **kwargs))


def _prepare_transformers_call(model: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    names = list(inspect.signature(model.generate).parameters)
    args, kwargs = args[:1], dict(zip(names[1:], args[1:], strict=False)) | kwargs
    given, own = kwargs.get("generation_config"), inspect.signature(model.forward).parameters
    for name in kwargs.keys() - {"tokenizer", *own}:
        if kwargs[name] is not None and name in OPTION_NAMES:
            raise misplaced_option(name, "torch.compile")
    if kwargs.get("exact") and "exact" not in own:
        raise ValueError("Only sfi_compile.generate(model, ...) takes exact=True.")

    def setting(name: str) -> Any:
        values = (kwargs.get(name), getattr(given, name, None), getattr(model.generation_config, name, None))
        return next((value for value in values if value is not None), None)

    prompts = (*args[:1], *(kwargs.get(name) for name in ("inputs", "input_ids", "inputs_embeds")))
    prompt = next((value for value in prompts if value is not None), None)
    # Past a learned position table a model fails with an index error, which on a GPU ends the process.
    if prompt is not None and not model.config.is_encoder_decoder and not rope_variants(model.config):
        check_prompt_length(model.config, prompt.shape[1])

    overrides: dict[str, Any] = {"disable_compile": True}
    chose_cache = any(setting(name) is not None for name in (*CACHE_NAMES, "cache_implementation"))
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
