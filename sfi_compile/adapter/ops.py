"""The ops that only a rewritten graph calls. A cache that grows is not in the graph, so they get None for it."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from sfi_compile.runtime.ops import define, define_served


def _write(
    cache: Tensor,
    geometry: list[int],
    method: str,
    form: str,
    numbers: list[int],
    tensors: list[Tensor],
    source: Tensor,
) -> None:
    """Writes to a view of a cache, given the cache itself. Inductor misplaces some views that an op mutates.

    `geometry` holds the view's sizes, its strides, and its offset from the cache's. `form` has a word for each entry of
    the index, of three letters for a slice: n is the next number, t the next tensor, e an ellipsis and - None.
    """
    ndim = len(geometry) // 2
    view = cache.as_strided(geometry[:ndim], geometry[ndim:-1], cache.storage_offset() + geometry[-1])
    supplies: dict[str, Iterator[Any]] = {"n": iter(numbers), "t": iter(tensors)}

    def value(letter: str) -> Any:
        return next(supplies[letter]) if letter in supplies else ... if letter == "e" else None

    index = tuple(slice(*map(value, word)) if len(word) == 3 else value(word) for word in form.split())
    if method == "setitem":
        view[index] = source
    else:
        getattr(view, method)(*index, source)


trigger = define_served(
    "trigger", "Tensor query, Tensor? mask, Tensor? token_ids, Tensor? deepest_keys, int value_size"
)
# All layers' K and V are arguments so that a compiler keeps them intact while the second stream may read them.
join = define_served("join", "Tensor[] keys, Tensor[] values")
write = define(
    "write(Tensor(a!) cache, SymInt[] geometry, str method, str form, SymInt[] numbers, Tensor[] tensors, "
    "Tensor source) -> ()",
    _write,
)
