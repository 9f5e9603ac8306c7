"""Writes to a view of a cache, given the cache itself. Inductor misplaces some views that an op mutates."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor


def write(
    cache: Tensor,
    geometry: list[int],
    method: str,
    form: str,
    numbers: list[int],
    tensors: list[Tensor],
    source: Tensor,
) -> None:
    """`geometry` holds the view's sizes, its strides, and its offset from the cache's.

    `form` has a word for each entry of the index, of three letters for a slice: n is the next number, t the next
    tensor, e an ellipsis and - None.
    """
    rank = len(geometry) // 2
    view = cache.as_strided(geometry[:rank], geometry[rank:-1], cache.storage_offset() + geometry[-1])
    supplies: dict[str, Iterator[Any]] = {"n": iter(numbers), "t": iter(tensors)}

    def value(letter: str) -> Any:
        return next(supplies[letter]) if letter in supplies else ... if letter == "e" else None

    index = tuple(slice(*map(value, word)) if len(word) == 3 else value(word) for word in form.split())
    if method == "setitem":
        view[index] = source
    else:
        getattr(view, method)(*index, source)
