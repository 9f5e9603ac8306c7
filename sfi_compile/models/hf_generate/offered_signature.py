"""The signature that transformers sees of a `custom_generate`, by which it decides which keywords to hand over.

No fixed one serves. transformers would pass an `attention_mask` in it twice, and without `max_new_tokens` it would hold
the prompt to its default length. And it refuses, or works on, whatever the signature lacks.
"""

import functools
import inspect
from collections.abc import Callable
from types import FrameType, MappingProxyType
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])
# transformers passes these on in any case, so it must keep them.
_PREPARED = (
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids"),
    *("logits_to_keep", "mm_encoder_outputs"),
)


class _Offered(inspect.Signature):
    @property
    def parameters(self) -> MappingProxyType[str, inspect.Parameter]:
        asker = getattr(inspect.currentframe(), "f_back", None)
        if asker is None or not is_in_transformers(asker, "_extract_generation_mode_kwargs"):
            return super().parameters
        keywords = asker.f_locals["kwargs"]
        # transformers has set it aside, and would then miss it for stop strings.
        if (tokenizer := asker.f_locals["generation_mode_kwargs"].get("tokenizer")) is not None:
            keywords["tokenizer"] = tokenizer
        theirs = _their_names()
        names = [name for name, value in keywords.items() if _is_ours(name, value, theirs)]
        return MappingProxyType({name: inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names})


def offered_to_transformers(function: _Function) -> _Function:
    """Marks a function as ours. To all others than transformers, its signature stays as it is written."""
    vars(function)["__signature__"] = _Offered.from_callable(function)
    return function


def is_offered(function: Any) -> bool:
    function = function.func if isinstance(function, functools.partial) else function
    return isinstance(getattr(function, "__signature__", None), _Offered)


def is_in_transformers(frame: FrameType, function: str) -> bool:
    return frame.f_code.co_name == function and frame.f_globals.get("__name__") == "transformers.generation.utils"


def _their_names() -> set[str]:
    from transformers import GenerationConfig

    from sfi_compile.models.hf_generate.output import CACHE_KEY

    return {*_PREPARED, CACHE_KEY, *vars(GenerationConfig())}


def _is_ours(name: str, value: Any, theirs: set[str]) -> bool:
    """Whether to keep it from transformers, which would refuse it, encode its images, or allocate a cache for it."""
    if name == "max_new_tokens":
        return not isinstance(value, int) or value < 1
    return name not in theirs or name in ("temperature", "prefill_chunk_size")
