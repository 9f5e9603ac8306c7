"""What `sfi_compile.generate` returns with `return_dict_in_generate=True`.

This module imports transformers, so it is itself imported late.
"""

from dataclasses import InitVar, dataclass, fields
from typing import Any

from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from sfi_compile.models.config import CACHE_NAMES

# transformers has renamed it, and its pipelines go by their own version's name.
CACHE_KEY = next(each.name for each in fields(GenerateDecoderOnlyOutput) if each.name in CACHE_NAMES)
(_OTHER_NAME,) = set(CACHE_NAMES) - {CACHE_KEY}


@dataclass
class Generation(GenerateDecoderOnlyOutput):
    """transformers' own output, with more. Its cache goes by both names."""

    logprobs: Tensor | None = None
    # These are no keys, since a pipeline takes every tuple among those for one of tensors.
    reused_tokens: InitVar[tuple[int, ...]] = ()
    cancelled: InitVar[bool] = False

    def __post_init__(self, reused_tokens: tuple[int, ...], cancelled: bool) -> None:
        super().__post_init__()
        self.__dict__.update(reused_tokens=reused_tokens, cancelled=cancelled)

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(CACHE_KEY if key == _OTHER_NAME else key)


setattr(Generation, _OTHER_NAME, property(lambda self: getattr(self, CACHE_KEY)))
