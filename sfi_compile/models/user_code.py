"""What a user's code in a model, such as a hook, can reach. Running it would show more, but it would see that run."""

import functools
import itertools
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

PLAIN = (type(None), bool, int, float, str, bytes)
# Their code keeps no state that a result depends on outside the model.
_LIBRARIES = {"torch", "transformers", "kernels", "peft", "accelerate", "torchao", "huggingface_hub", "numpy"}
_LIBRARIES |= {"safetensors", "compressed_tensors", "sfi_compile", *sys.stdlib_module_names}
_MOST_VALUES = 50_000


def is_users(value: Any) -> bool:
    return package_of(value) not in _LIBRARIES


def package_of(value: Any) -> str:
    """The package whose code it is. A wrapper takes the `__module__` of what it wraps, but not the globals."""
    code = code_of(value)
    name = code.__globals__.get("__name__") if isinstance(code, FunctionType) else code.__module__
    return str(name).partition(".")[0]


def code_of(value: Any) -> FunctionType | type:
    """The function that calling it runs, or else its class."""
    while isinstance(value, functools.partial | MethodType):
        value = value.func if isinstance(value, functools.partial) else value.__func__
    return value if isinstance(value, FunctionType | type) else type(value)


def reached_from(roots: Iterable[Any], known: set[int]) -> tuple[list[Any], list[Tensor]]:
    """Plain values and tensors, but for those behind the `known` ids. If there are too many, one equals no other."""
    values, tensors, waiting, seen = list[Any](), list[Tensor](), deque(roots), dict[int, tuple[int, Any]]()
    while waiting:
        if len(values) + len(waiting) > _MOST_VALUES:
            return [object()], []
        if isinstance(value := waiting.popleft(), (*PLAIN, np.generic)):
            values.append(value)
        elif id(value) in known or id(value) in seen:  # which of them it is still counts
            values.append(("again", seen[id(value)][0] if id(value) in seen else id(value)))
        else:
            seen[id(value)] = len(seen), value  # held, or a later one could get its id
            tensors += [value] if isinstance(value, Tensor) else []
            waiting += (parts := list(itertools.islice(_parts_of(value), _MOST_VALUES + 1)))
            values.append((getattr(code := code_of(value), "__code__", code), len(parts)))
    return values, tensors


def _parts_of(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor):
        yield from value.shape
    elif isinstance(value, np.ndarray):
        yield hash(value.tobytes())
    elif isinstance(value, Mapping):
        yield from (each for pair in value.items() for each in pair)
    elif isinstance(value, list | tuple | set | frozenset | deque):
        yield from value
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, ContextVar):
        yield value.get(None)
    elif isinstance(value, FunctionType):
        yield from _variables_of(value)
    elif not isinstance(value, ModuleType):
        # Of a library's object, such as a logger or an event, only what lies on its surface.
        is_open = is_users(value) or isinstance(value, torch.nn.Module) or "Namespace" in type(value).__name__
        slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
        attributes = {**getattr(value, "__dict__", {}), **slots}
        yield from (each for name, each in attributes.items() if name[:2] != "__" and (is_open or type(each) in PLAIN))
        if is_users(value):
            yield from value.__bases__ if isinstance(value, type) else [type(value)]
            yield vars(value).get("__call__") if isinstance(value, type) else None


def _variables_of(function: FunctionType) -> Iterator[Any]:
    """The values that a function can reach. Of a library's, only the user's function that it may wrap."""
    if not is_users(function):
        yield getattr(function, "__wrapped__", None)
        return
    yield from (function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it has no value yet
            yield cell.cell_contents
    names = list(_names_in(function.__code__))
    for value in (function.__globals__[name] for name in names if name in function.__globals__):
        if isinstance(value, ModuleType) and value.__name__.partition(".")[0] not in _LIBRARIES - {"os"}:  # environ
            yield from (vars(value)[name] for name in names if name in vars(value))
        yield value


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
