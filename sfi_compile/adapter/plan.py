"""What the pass found, in terms of the graph's inputs and outputs."""

from dataclasses import dataclass
from typing import Any

from sfi_compile.config import Config

_ALL = slice(None)


@dataclass(frozen=True)
class CacheAxes:
    """How a cache's axes relate to the kernels'."""

    order: tuple[int | None, int | None, int, int]  # of B, H, T and D; None where the cache has none
    ndim: int  # any other axis has size 1
    head_size: int | None = None  # set where the last axis holds all heads; `order` and `ndim` count it as two

    def view(self, cache: Any) -> Any:
        """The [B, H, T, D] view of a tensor, or of a proxy for one."""
        if self.head_size is not None:
            cache = cache.unflatten(-1, (-1, self.head_size))
        spare = [axis for axis in range(self.ndim) if axis not in self.order]
        permutation = [axis for axis in self.order if axis is not None] + spare
        if permutation != sorted(permutation):
            cache = cache.permute(*permutation)
        index = (*(None if axis is None else _ALL for axis in self.order), *[0] * len(spare))
        return cache if index == (_ALL,) * 4 else cache[index]


@dataclass(frozen=True)
class LayerName:
    path: str  # of its module, from the code that was compiled
    place: int | None = None  # among the graph's layers, where several have one path
    cache_index: int | None = None  # where the graph shows this layer alone

    def under(self, caller: str = "") -> str:
        """The layer's full name, when the graph runs in the call of the module whose path is `caller`."""
        index = self.place if caller or self.cache_index is None else self.cache_index
        path = ".".join(filter(None, (caller, self.path))) or "attention"
        return path if index is None else f"{path}[{index}]"


@dataclass(frozen=True)
class Growth:
    """A K or V cache that the original graph extends by cat."""

    input: int
    outputs: tuple[int, ...]
    axes: CacheAxes


@dataclass(frozen=True)
class LayerGroup:
    """Rewritten layers that share a mask and a shape, and so one state."""

    layers: tuple[LayerName, ...]
    keys_input: int  # the graph input that holds the deepest layer's K
    cache_inputs: tuple[int, ...]  # those that hold each layer's K and V
    growths: tuple[tuple[Growth, Growth], ...]  # each layer's K and V, if they grow
    is_written_earlier: bool  # before a graph break, so K may be another tensor at each step
    only_appends: bool  # the graph leaves the cache's earlier positions alone
    sees_token_ids: bool


@dataclass(frozen=True)
class Plan:
    config: Config
    groups: tuple[LayerGroup, ...]
    skipped: tuple[tuple[LayerName, str], ...]
    embedding_input: int | None = None  # the token embedding's weight, which tells one model from another
    is_whole_model: bool = False
    has_layer_numbers: bool = True  # otherwise `dense_layers` is applied as the graph runs
    sliding_layers: tuple[int, ...] = ()  # so are these, which the graph may serve without showing their window

    @property
    def cache_inputs(self) -> frozenset[int]:
        return frozenset(index for group in self.groups for index in group.cache_inputs)
