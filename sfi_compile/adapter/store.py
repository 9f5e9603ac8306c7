"""Ties states to caches. A state lives exactly as long as the memory of the K cache that it describes.

Where a graph is handed another K at each step, it lives as long as the object that holds the cache instead.
"""

from collections.abc import Hashable
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sfi_compile.adapter.cache_state import CacheState

_states = WeakIdKeyDictionary()


def find(home: Any, purpose: Hashable) -> CacheState | None:
    owner, offset = _place(home)
    return _states.get(owner, {}).get((offset, purpose))


def attach(home: Any, purpose: Hashable, state: CacheState) -> None:
    owner, offset = _place(home)
    _states.setdefault(owner, {})[offset, purpose] = state


def states_of(keys: Tensor) -> list[CacheState]:
    return list(_states.get(keys.untyped_storage(), {}).values())


def _place(home: Any) -> tuple[Any, int]:
    return (home.untyped_storage(), int(home.storage_offset())) if isinstance(home, Tensor) else (home, 0)
