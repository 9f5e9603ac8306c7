"""How a cache's axes relate to the kernels'."""

from dataclasses import dataclass
from typing import Any

_ALL = slice(None)


@dataclass(frozen=True)
class CacheAxes:
    order: tuple[int | None, int | None, int, int]  # of B, H, T and D; None where the cache has none
    ndim: int  # any other axis has size 1
    head_size: int | None = None  # set where the last axis holds all heads; `order` and `ndim` count it as two

    def view(self, cache: Any) -> Any:
        """[B, H, T, D] of a tensor, or of a proxy for one."""
        if self.head_size is not None:
            cache = cache.unflatten(-1, (-1, self.head_size))
        spare = [axis for axis in range(self.ndim) if axis not in self.order]
        permutation = [axis for axis in self.order if axis is not None] + spare
        if permutation != sorted(permutation):
            cache = cache.permute(*permutation)
        index = (*(None if axis is None else _ALL for axis in self.order), *[0] * len(spare))
        return cache if index == (_ALL,) * 4 else cache[index]
