"""`rows`, `heads` and `positions` are tensors that broadcast to one shape, unless they are a number or a slice."""

import torch
from torch import Tensor

from sfi_compile.kernels.view import KVView

KEYS, VALUES = 0, 1
Address = tuple[Tensor, Tensor, Tensor]


def address(view: KVView, rows: Tensor, heads: Tensor, positions: Tensor) -> Address:
    """An index into K or V, or with ranks for `positions`, into the sketch."""
    if view.pages is None:
        return rows, heads, positions
    page = view.keys.shape[2]
    return view.pages[rows, positions // page].long(), heads, positions % page


def gather(stored: Tensor, where: Address) -> Tensor:
    if not stored.is_contiguous():
        return stored[where]
    # Whole lines are copied several times faster than elements.
    lines = (where[0] * stored.shape[1] + where[1]) * stored.shape[2] + where[2]
    return stored.flatten(0, 2).index_select(0, lines.flatten()).unflatten(0, lines.shape)


def scatter(stored: Tensor, where: Address, new: Tensor) -> None:
    if stored.stride(1) == 0:  # one head that poses as several
        stored, where = stored[:, :1], (where[0], where[1] * 0, where[2])
    stored[where] = new.to(stored.dtype)


def read(view: KVView, which: int, where: Address) -> Tensor:
    """`KEYS` or `VALUES`, in float32 at least."""
    codes = _widened(gather((view.keys, view.values)[which], where))
    return codes if view.scales is None else codes * view.scales[which, where[1], None]


def read_rows(view: KVView, rows: slice, positions: slice | Tensor) -> tuple[Tensor, Tensor]:
    """K and V [rows, H, T, size] of all heads, in float32 at least. Where it can, it copies nothing."""
    if view.pages is None and view.scales is None:
        return _widened(view.keys[rows, :, positions]), _widened(view.values[rows, :, positions])
    own, heads, positions = (
        torch.arange(each.start, each.stop, device=view.keys.device) if isinstance(each, slice) else each
        for each in (rows, slice(0, view.keys.shape[1]), positions)
    )
    where = address(view, own[:, None, None], heads[:, None], positions)
    return read(view, KEYS, where), read(view, VALUES, where)


def write(view: KVView, where: Address, keys: Tensor, values: Tensor) -> None:
    for which, (stored, new) in enumerate(((view.keys, keys), (view.values, values))):
        scatter(stored, where, new if view.scales is None else encoded(new, view.scales[which, where[1]], stored.dtype))


def encoded(new: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """`scales` broadcast to all of `new`'s axes but the last."""
    largest = torch.finfo(dtype).max
    return (new / scales[..., None]).clamp_(-largest, largest).to(dtype)


def _widened(codes: Tensor) -> Tensor:
    return codes if codes.itemsize == 8 else codes.float()
