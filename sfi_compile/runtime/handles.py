"""A handle is what stands for a state in a graph. It is on the CPU, so reading it never waits for the GPU."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

_numbers = itertools.count()
_by_number: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def new_handle(number: int = -1) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor([number], device="cpu")


def handle_for(state: Any) -> Tensor:
    number = next(_numbers)
    _by_number[number] = state
    return new_handle(number)


def state_of(handle: Tensor) -> Any:
    return _by_number[int(handle)]
