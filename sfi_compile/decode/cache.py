"""The loop's KV cache. It holds no padding: each row fills it from position 0."""

import math
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from sfi_compile.models.decoder import Decoder
from sfi_compile.runtime.room import check_memory

_LEAST_BUCKET = 512
_BUCKETS_PER_DOUBLING = 8


def bucket(length: int) -> int:
    """Near lengths get one size, so that a call can reuse the last one's memory, and a conversation has room."""
    step = max(_LEAST_BUCKET, (1 << (length.bit_length() - 1)) // _BUCKETS_PER_DOUBLING)
    return math.ceil(length / step) * step


class Cache:
    """Opaque to users, who only copy it or hand it back to `generate`."""

    def __init__(self, decoder: Decoder, rows: int) -> None:
        self.keys: list[Tensor] = []  # a layer's is [rows, heads, capacity, size]; allocated by its first write
        self.values: list[Tensor] = []
        self.names: list[str] = []  # of each layer's module
        self.groups: list[int] = []  # each layer's query heads a KV head
        self.capacity = 0
        self.held = [torch.zeros(0, dtype=torch.int64)] * rows  # on the CPU, each row's ids whose K and V are in place
        self.exact_counts = [0] * rows  # how many of those are the dense model's, with no fast step behind them
        self.prompt_lengths = [0] * rows
        self._embedding, self._dtype = weakref.ref(decoder.embedding), decoder.embedding.dtype
        self._layers = decoder.layers
        self._lock, self._is_in_use = threading.RLock(), False

    def __copy__(self) -> "Cache":
        """A fork, which shares nothing: each would write over the other's positions."""
        fork = object.__new__(Cache)
        with self._lock, torch.inference_mode(False):
            vars(fork).update(
                {name: list(each) if isinstance(each, list) else each for name, each in vars(self).items()}
            )
            fork.keys, fork.values = ([each.clone() for each in tensors] for tensors in (self.keys, self.values))
        fork._lock, fork._is_in_use = threading.RLock(), False
        return fork

    def __deepcopy__(self, memo: dict[int, Any]) -> "Cache":
        return self.__copy__()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """For one call, while other threads wait. If it fails, the room that it made is given back."""
        with self._lock:
            if self._is_in_use:
                raise ValueError("The cache is in use by a call that has not returned. Pass copy.copy(cache).")
            self._is_in_use, capacity = True, self.capacity
            try:
                yield
            except BaseException:
                if capacity:
                    self._resize(max(capacity, bucket(max(map(len, self.held)) + 1)))
                raise
            finally:
                self._is_in_use = False

    def check_fits(self, decoder: Decoder, rows: int) -> None:
        moved = decoder.embedding.dtype != self._dtype or any(keys.device != decoder.device for keys in self.keys)
        if self._embedding() is not decoder.embedding or moved:
            raise ValueError("The cache belongs to another model, or the model has changed its dtype or device.")
        if rows != len(self.held):
            raise ValueError(f"The cache has {len(self.held)} rows, but input_ids has {rows}.")

    def shared_with(self, prompts: list[Tensor]) -> list[int]:
        """How many of each prompt's first tokens are in place. Never its last, whose logits are needed."""
        counts = []
        for held, prompt in zip(self.held, prompts, strict=True):
            most = min(len(held), len(prompt) - 1)
            counts.append(int((held[:most] == prompt[:most]).cumprod(0).sum()))
        return counts

    def make_room(self, prompts: list[Tensor], new_tokens: int, exact: bool = False) -> None:
        """Forget what the prompts do not start with, and grow to hold them and what will follow.

        With `exact`, also forget what fast steps have had a part in.
        """
        self._resize(max(self.capacity, bucket(max(map(len, prompts)) + new_tokens)))
        shared = self.shared_with(prompts)
        self.keep(list(map(min, self.exact_counts, shared)) if exact else shared)
        self.prompt_lengths = [len(prompt) for prompt in prompts]

    def keep(self, counts: list[int]) -> None:
        """Only so many of each row's positions."""
        self.exact_counts = list(map(min, self.exact_counts, counts))
        self.held = [held[:count] for held, count in zip(self.held, counts, strict=True)]

    def _resize(self, capacity: int) -> None:
        # One at a time, so that growing never needs the memory of two caches.
        for tensors in (self.keys, self.values):
            for index, old in enumerate(tensors):
                if old.shape[2] != capacity:
                    resized = self._allocate(old, capacity)
                    resized[:, :, : old.shape[2]] = old[:, :, :capacity]
                    tensors[index] = resized
        self.capacity = capacity

    def extend(self, row: int, held: Tensor, densely: bool) -> None:
        """Note that a row now holds `held`."""
        if densely and self.exact_counts[row] == len(self.held[row]):
            self.exact_counts[row] = len(held)
        self.held[row] = held

    def layer(self, index: int, query: Tensor, new_keys: Tensor, name: Callable[[], str]) -> tuple[Tensor, Tensor]:
        if index == len(self.keys):
            keys = self._allocate(new_keys, self.capacity)
            values = self._allocate(new_keys, self.capacity)
            path = name()
            self.names.append(f"{path}[{index}]" if path in self.names else path)
            self.groups.append(query.shape[1] // keys.shape[1])
            self.keys.append(keys)
            self.values.append(values)
        if (stored := self.keys[index].dtype) != new_keys.dtype:
            raise ValueError(
                f"The cache holds {stored}, but the model now gives {new_keys.dtype}. "
                "Use a cache under the torch.autocast setting that it was begun with."
            )
        return self.keys[index], self.values[index]

    def _allocate(self, like: Tensor, capacity: int) -> Tensor:
        shape = (len(self.held), like.shape[1], capacity, like.shape[3])
        what = f"A cache of {len(self.held)} × {capacity:,} positions, for the prompt and max_new_tokens,"
        check_memory(what, 2 * self._layers * math.prod(shape) * like.element_size(), like.device)
        return like.new_zeros(shape)
