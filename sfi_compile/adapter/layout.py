"""How a cache's axes relate to the kernels'."""

from dataclasses import dataclass
from typing import Any

_ALL = slice(None)


@dataclass(frozen=True)
class Layout:
    axes: tuple[int | None, int | None, int, int]  # of B, H, T and D; None where the cache has none
    rank: int  # any other axis has size 1
    head_size: int | None = None  # set where the last axis holds all heads; `axes` and `rank` count it as two

    def view(self, cache: Any) -> Any:
        """[B, H, T, D] of a tensor, or of a proxy for one."""
        if self.head_size is not None:
            cache = cache.unflatten(-1, (-1, self.head_size))
        spare = [axis for axis in range(self.rank) if axis not in self.axes]
        order = [axis for axis in self.axes if axis is not None] + spare
        if order != sorted(order):
            cache = cache.permute(*order)
        index = (*(None if axis is None else _ALL for axis in self.axes), *[0] * len(spare))
        return cache if index == (_ALL,) * 4 else cache[index]
