"""Ties states to caches. A state lives exactly as long as the memory of the K cache that it describes."""

import weakref
from collections.abc import Hashable

from torch import Tensor, UntypedStorage

from sfi_compile.runtime.state import CacheState

_states: weakref.WeakKeyDictionary[UntypedStorage, dict[Hashable, CacheState]] = weakref.WeakKeyDictionary()


def find(keys: Tensor, purpose: Hashable) -> CacheState | None:
    return _states.get(keys.untyped_storage(), {}).get((keys.storage_offset(), purpose))


def attach(keys: Tensor, purpose: Hashable, state: CacheState) -> None:
    _states.setdefault(keys.untyped_storage(), {})[keys.storage_offset(), purpose] = state


def hand_on(old_keys: Tensor, new_keys: Tensor, purpose: Hashable) -> None:
    """For a cache that is a new tensor at every step. Whoever else holds the old one starts afresh."""
    attach(new_keys, purpose, _states[old_keys.untyped_storage()].pop((old_keys.storage_offset(), purpose)))


def states_of(keys: Tensor) -> list[CacheState]:
    return list(_states.get(keys.untyped_storage(), {}).values())


def forget(keys: Tensor) -> None:
    _states.pop(keys.untyped_storage(), None)
