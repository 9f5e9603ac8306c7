"""What a graph that is only a piece of a model cannot show, read from the module calls that it runs in.

Hooks could carry the same, but they would change the user's model, and Dynamo would trace them.
"""

import weakref
from typing import Any

from torch import Tensor, nn

from sfi_compile.torch_private.modules import module_calls, uncompiled_path

_NOT_TOKENS = ("pos", "mask", "type", "label")  # parts of the names of other integer arguments
_paths: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()


class Caller:
    def __init__(self, looks: bool = True) -> None:
        self._calls = list(module_calls()) if looks else []

    @property
    def path(self) -> str:
        """The innermost module's path from the outermost."""
        if not self._calls or (module := self._calls[0][0]) is (root := self._calls[-1][0]):
            return ""
        if module not in _paths:
            for name, each in root.named_modules():
                _paths[each] = uncompiled_path(name)
        return _paths.setdefault(module, "")

    @property
    def first_weight(self) -> Tensor | None:
        """The outermost module's first weight, which tells one model from another."""
        return next(self._calls[-1][0].parameters(), None) if self._calls else None

    @property
    def cache(self) -> Any:
        """The object that holds the KV cache, if one was passed down."""
        arguments = (value for _, args, kwargs in self._calls for value in (*args, *kwargs.values()))
        # A tuple is no home for a state: it cannot be referred to weakly, and is new at each step.
        holders = (value for value in arguments if type(value).__weakrefoffset__)
        return next((value for value in holders if "cache" in type(value).__name__.lower()), None)

    @property
    def token_ids(self) -> Tensor | None:
        """The first tensor of the innermost call where that is one integer a row."""
        for _, args, kwargs in self._calls:
            named = [value for name, value in kwargs.items() if not any(part in name for part in _NOT_TOKENS)]
            arguments = (kwargs.get("decoder_input_ids"), kwargs.get("input_ids"), *args, *named)
            first = next((value for value in arguments if isinstance(value, Tensor)), None)
            is_integer = first is not None and not first.is_floating_point() and first.element_size() >= 4
            if first is not None and is_integer and first.shape[1:] in ((), (1,)) and first.dim():
                return first
        return None
