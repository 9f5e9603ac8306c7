"""The loop's KV cache. It holds no padding: each row fills it from slot 0, so a token's slot is its position."""

import math
import weakref
from typing import Any

import torch
from torch import Tensor

from sfi_compile.decode.models import Decoder, Unsupported

_LEAST_BUCKET = 512
_BUCKETS_PER_DOUBLING = 8


def bucket(length: int) -> int:
    """Near lengths get one size, so that a call can reuse the last one's memory, and a conversation has room."""
    step = max(_LEAST_BUCKET, (1 << (length.bit_length() - 1)) // _BUCKETS_PER_DOUBLING)
    return math.ceil(length / step) * step


class Cache:
    """Opaque to users, who only hand it back to `generate`."""

    def __init__(self, decoder: Decoder, rows: int) -> None:
        self.keys: list[Tensor] = []  # a layer's is [rows, heads, capacity, size]; allocated by its first write
        self.values: list[Tensor] = []
        self.capacity = 0
        self.held = [torch.zeros(0, dtype=torch.int64)] * rows  # on the CPU, each row's ids whose K and V are in place
        self.exact_counts = [0] * rows  # how many of those are the dense model's, with no fast step behind them
        self.prompt_lengths = [0] * rows
        self._embedding, self._dtype = weakref.ref(decoder.embedding), decoder.embedding.dtype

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
        shared = self.shared_with(prompts)
        self.exact_counts = list(map(min, self.exact_counts, shared))
        self.held = [
            held[:count] for held, count in zip(self.held, self.exact_counts if exact else shared, strict=True)
        ]
        self.prompt_lengths = [len(prompt) for prompt in prompts]
        self.capacity = max(self.capacity, bucket(max(self.prompt_lengths) + new_tokens))
        # One at a time, so that growing never needs the memory of two caches.
        for tensors in (self.keys, self.values):
            for index, old in enumerate(tensors):
                if old.shape[2] < self.capacity:
                    grown = self._allocate(old)
                    grown[:, :, : old.shape[2]] = old
                    tensors[index] = grown

    def extend(self, row: int, held: Tensor, densely: bool) -> None:
        """Note that a row now holds `held`."""
        if densely and self.exact_counts[row] == len(self.held[row]):
            self.exact_counts[row] = len(held)
        self.held[row] = held

    def layer(self, index: int, new_keys: Tensor, new_values: Tensor) -> tuple[Tensor, Tensor]:
        if index == len(self.keys):
            keys, values = self._allocate(new_keys), self._allocate(new_values)
            self.keys.append(keys)
            self.values.append(values)
        return self.keys[index], self.values[index]

    def _allocate(self, like: Tensor) -> Tensor:
        # Zeros, because a layer in dense_layers multiplies every slot by its weight, even if that is 0.
        return like.new_zeros(len(self.held), like.shape[1], self.capacity, like.shape[3])


class CacheView:
    """The part of transformers' cache interface that a model sees. It promises no more than the loop can keep."""

    is_compileable = False

    def __init__(self, layers: int) -> None:
        self.is_sliding = [False] * layers

    def get_seq_length(self, *layer: Any) -> None:
        """Rows differ in length. Some models ask all the same; one that uses the answer fails, and is refused."""

    def check_layer(self, index: int, expected: int) -> None:
        if index != expected:
            raise Unsupported("its layers do not each write the cache once, in order")
