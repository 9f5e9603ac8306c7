"""How kernels reach a view's sketch."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels.view import KVView
from sfi_compile.kernels.view.kernel import Cache


class Stored(NamedTuple):
    """One tensor of a `Sketch`, and its strides. The `WIDTH` elements of a position are adjacent."""

    data: Tensor
    block: int
    head: int
    addresses: Tensor | None
    WHICH: tl.constexpr  # of `addresses`
    POSITION: tl.constexpr
    WIDTH: tl.constexpr


def sketch_of(view: KVView) -> list[Stored]:
    """Codes, scales and centres."""
    assert view.sketch is not None and (view.pages is None or view.keys.shape[2] % 16 == 0)
    addresses, tensors = view.sketch.addresses, enumerate(view.sketch.tensors)
    return [
        Stored._make((each, *each.stride()[:2], addresses, *map(tl.constexpr, (which, each.stride(2), each.shape[3]))))
        for which, each in tensors
    ]


@triton.jit
def open_stored(stored: Stored, cache: Cache, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    """What `locate` takes as `start`."""
    start = stored.data
    if stored.addresses is not None:
        start = tl.multiple_of(tl.load(stored.addresses + stored.WHICH).to(start.dtype), 16)
    if cache.pages is None:
        start += row * stored.block
    return start + head * stored.head


@triton.jit
def locate(
    stored: Stored, start: tl.tensor, cache: Cache, row: tl.tensor, ranks: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """Pointers to the first element of each of these ranks."""
    if cache.pages is not None:
        blocks = tl.load(cache.pages + row * cache.pages_stride + ranks // cache.PAGE, live, 0)
        start, ranks = start + blocks.to(tl.int64) * stored.block, ranks % cache.PAGE
    return start + ranks * stored.POSITION
