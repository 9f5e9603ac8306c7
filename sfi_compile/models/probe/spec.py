"""What a model keeps from one token to the next, and which of its layers read that. `survey.py` finds it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Store(NamedTuple):
    """The K and V that one layer caches."""

    heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    window: int | None = None  # a token sees at most so many positions
    is_chunked: bool = False  # those of its own chunk, rather than the newest
    is_latent: bool = False  # one compressed key for all heads, whose first elements are also the value

    @property
    def position_bytes(self) -> int:
        return self.heads * (self.key_size + self.value_size * (not self.is_latent)) * self.dtype.itemsize

    def oldest_seen(self, positions: Tensor) -> Tensor:
        if self.window is None:
            return torch.zeros_like(positions)
        return positions - positions % self.window if self.is_chunked else (positions + (1 - self.window)).clamp(min=0)


class Site(NamedTuple):
    """One attention. Several may read one store."""

    name: str  # of its module
    number: int  # of its layer
    store: int
    query_heads: int
    is_spelled_out: bool  # as a softmax between two products, rather than SDPA


class Expansion(NamedTuple):
    """The matrices that turn a latent store's key and value into each head's K and V."""

    keys: Tensor  # [query heads, the store's key size, D]
    values: Tensor  # [query heads, the store's value size, E]


StateKey = tuple[int, str, int]  # a cache layer's number, its table of states, and the place in that


@dataclass(frozen=True)
class ModelSpec:
    stores: tuple[Store, ...]
    sites: tuple[Site, ...]
    written_by: tuple[int, ...]  # each store's cache layer
    last_readers: tuple[int, ...]  # each store's last site
    cache_layers: list[Any]  # transformers' own, which hold one row of any recurrent state
    mixers: dict[str, list[StateKey]]  # the modules that keep such state, by path
    needs_length: bool  # it takes one position for all rows from the cache's length, which counts padding
    expansions: tuple[Expansion | None, ...]  # by site
    unkept_window: float  # the shortest that is taken for none, since the model's positions end before it
    resumes: bool = True  # or a prompt must be fed in one pass, from its start

    @property
    def has_spelled_out(self) -> bool:
        return any(site.is_spelled_out for site in self.sites)

    @property
    def can_verify(self) -> bool:
        """Whether no mixer holds an attention: a verifying pass feeds mixers token by token, and attention at once."""
        return not any(f"{site.name}.".startswith(f"{path}.") for site in self.sites for path in self.mixers)
