"""Extends a cache that the model would `cat`, in memory with room to spare, so that a step copies nothing."""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

_LEAST_ROOM = 256  # positions
_ROOM_SHARE = 8  # of the length, so that each position is copied about this many times in all

# The one view of each buffer that may be extended. A shorter one, as after a crop or a fork, would overwrite another's.
_tips: weakref.WeakKeyDictionary[UntypedStorage, Any] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def is_tip(cache: Tensor) -> bool:
    return _tips.get(cache.untyped_storage()) == _geometry(cache)


def extended(cache: Tensor, axis: int) -> Tensor:
    """`cache` with one more position along `axis`, which is still to be written. `cache` keeps its values."""
    shape = list(cache.shape)
    shape[axis] += 1
    # A tensor made in inference mode could not be extended outside it.
    with _lock, torch.inference_mode(False):
        storage, strides = cache.untyped_storage(), cache.stride()
        was_tip = is_tip(cache) and _tips.pop(storage)
        # The last position stays free, or Dynamo would compile once more for a view that is contiguous.
        if not was_tip or shape[axis] >= _capacity(cache, axis):
            buffer = _copy_with_room(cache, axis)
            storage, strides = buffer.untyped_storage(), buffer.stride()
        # Not a view, whose base Dynamo would guard on.
        longer = cache.new_empty(0).set_(storage, 0, shape, strides)
        _tips[storage] = _geometry(longer)
    return longer


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _capacity(tip: Tensor, axis: int) -> int:
    return tip.untyped_storage().nbytes() * tip.shape[axis] // (tip.numel() * tip.element_size())


def _copy_with_room(cache: Tensor, axis: int) -> Tensor:
    shape, length = list(cache.shape), cache.shape[axis]
    shape[axis] += max(_LEAST_ROOM, length // _ROOM_SHARE)
    buffer = cache.new_empty(shape)
    buffer.narrow(axis, 0, length).copy_(cache.detach())
    # Saving a tensor saves all of its memory, which must hold nothing of an earlier request.
    buffer.narrow(axis, length, shape[axis] - length).zero_()
    return buffer
