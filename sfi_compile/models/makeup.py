"""All that a model's results depend on, as far as a look at it shows: its tensors, its settings and its code."""

import enum
import functools
import re
import sys
from collections.abc import Collection, Mapping
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sfi_compile.models.decoder import Decoder
from sfi_compile.models.features.adapters import idle_adapters
from sfi_compile.models.user_code import PLAIN, code_of, is_users, package_of, reached_from
from sfi_compile.torch_private.modules import global_hooks, parts_of
from sfi_compile.torch_private.tensors import plain_tensors

# What running, compiling or saving a model leaves on it, and what only generation reads.
_RECORDS = re.compile(
    r".*(cache|compil|hooks_installed|generation).*|rope_deltas|peft_config|targeted_.*|_is_hf_initialized"
    r"|architectures|dtype|transformers_version|(pad|bos|eos)_token_id"
)


class Makeup:
    """A model's tensors, settings and code. Adapters that are switched off are left out."""

    def __init__(self, decoder: Decoder) -> None:
        self.weights: list[tuple[str, Tensor]] = []  # what a checkpoint holds, each with its module's path
        self.others: list[Tensor] = []
        self.settings: list[tuple[str, Any]] = []  # by name, in plain values that keep no model alive
        self.users_code: list[Any] = []  # such as hooks
        self._seen, self._kinds, self._rotary = set[int](), set[type](), decoder.rotary.stand_ins
        self._adapters = set(getattr(decoder.model, "peft_config", ()))
        self.settings.append(("hooks", self._hooks([hook for table in global_hooks() for hook in table.values()])))
        self._visit(decoder.inner, "", ())
        if decoder.adds_positions:
            self._visit(decoder.model.prompt_encoder[decoder.model.active_adapter], "prompt", ())
        values, tensors = reached_from(self.users_code, self._seen)
        self.settings.append(("user's code", values))
        self.others += [part for each in tensors for part in plain_tensors(each)]

    def _visit(self, module: torch.nn.Module, path: str, idle: Collection[str]) -> None:
        """Adds a module and its children. If it is a table of a layer's adapters, those are `idle`."""
        kind, (children, weights, attributes, hooks) = type(module), parts_of(module)
        self.settings.append((path, (kind, self._hooks(hooks))))
        self._seen.add(id(module))
        if kind not in self._kinds:
            self._kinds.add(kind)
            self.settings.append(("methods", [self._code(each) for each in (kind, *_functions_of(kind))]))
        if path in self._rotary:  # it works its frequencies out anew from these
            attributes = {name: each for name, each in attributes.items() if "original" in name or name == "config"}
        own_idle = idle_adapters(module, self._adapters) if self._adapters else ()
        for name, weight in weights.items():
            if weight is not None and name not in idle and self._is_new(weight):
                self.weights += [(path, each) for each in plain_tensors(weight)]
                self.settings.append((name, (weight.shape, weight.dtype)))
        for name, value in attributes.items():
            if not _is_record(name) and name not in idle:
                self.settings.append((name, value if type(value) in PLAIN else self._describe(value, idle or own_idle)))
        for name, child in children.items():
            if child is not None and name not in idle:
                is_table = own_idle and type(child).__name__.endswith("Dict")
                self._visit(child, f"{path}.{name}" if path else name, own_idle if is_table else ())

    def _describe(self, value: Any, idle: Collection[str] = ()) -> Any:
        if isinstance(value, (*PLAIN, enum.Enum, torch.dtype)):
            return value
        if isinstance(value, Tensor):
            self.others += plain_tensors(value)
            return value.shape, value.dtype
        if isinstance(value, Mapping):
            return {key: self._describe(each) for key, each in value.items() if key not in idle}
        if isinstance(value, set | frozenset):
            return {each for each in value if isinstance(each, PLAIN) and each not in idle}
        if isinstance(value, np.ndarray | np.generic):
            return hash(value.tobytes())
        if isinstance(value, list | tuple):
            return [self._describe(each) for each in value]
        if hasattr(value, "get_text_config") and self._is_new(value):
            names = (name for name in vars(value) if name[0] != "_" and not _is_record(name))
            return {name: self._describe(vars(value)[name]) for name in names}
        if "Namespace" in type(value).__name__:
            return self._describe(vars(value))
        if hasattr(type(value), "model_dump") and package_of(value) == "compressed_tensors":  # a layer's scheme
            return self._describe(value.model_dump())
        return self._code(value)

    def _hooks(self, hooks: list[Any]) -> list[Any]:
        """The hooks' code, but for those that transformers adds as it runs, which only observe."""
        return [self._code(each) for each in hooks if package_of(each) != "transformers"]

    def _code(self, value: Any) -> Any:
        if isinstance(value, torch.nn.Module) or is_users(value) or is_users(getattr(value, "__wrapped__", None)):
            self.users_code.append(value)
        return getattr(code := code_of(value), "__code__", code)

    def _is_new(self, value: Any) -> bool:
        is_new = id(value) not in self._seen
        self._seen.add(id(value))
        return is_new


@functools.cache
def _is_record(name: str) -> bool:
    return bool(_RECORDS.fullmatch(name))


def _functions_of(kind: type) -> list[FunctionType]:
    """A class's methods, and in transformers the functions beside it, since users patch both."""
    tables: list[Mapping[str, Any]] = [vars(each) for each in kind.__mro__ if each is not torch.nn.Module]
    tables += [vars(sys.modules[kind.__module__])] if package_of(kind) == "transformers" else []
    return [each for table in tables for name, each in table.items() if type(each) is FunctionType and name[:2] != "__"]
