"""How the references reach one row of a view. Positions are [T] for all heads, or [H, T]."""

import torch
from torch import Tensor

from sfi_compile.kernels.common.step import Batch
from sfi_compile.kernels.common.view import KVView

KEYS, VALUES = 0, 1
Address = tuple[Tensor | int, Tensor, Tensor]


def address(view: KVView, row: int, positions: Tensor) -> Address:
    """An index [H, T] into K or V, or with logical positions, into the sketch."""
    heads = torch.arange(view.keys.shape[1], device=positions.device)[:, None]
    if view.pages is None:
        return row, heads, positions
    return view.pages[row, positions // view.page].long(), heads, positions % view.page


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
    """`KEYS` or `VALUES` [H, T, size], in float32 at least."""
    codes = _widened(gather((view.keys, view.values)[which], where))
    return codes if view.scales is None else codes * view.scales[which, where[1], None]


def read_whole(view: KVView, batch: Batch, row: int) -> tuple[Tensor, Tensor, Tensor]:
    """A row's K and V, and their positions. Where it can, it copies nothing."""
    length = int(batch.lengths[row])
    positions = batch.positions_of(row, torch.arange(length, device=view.keys.device))
    first, last = int(positions[0]), int(positions[-1])
    if view.pages is None and view.scales is None and last - first < length:
        return _widened(view.keys[row, :, first : last + 1]), _widened(view.values[row, :, first : last + 1]), positions
    where = address(view, row, positions)
    return read(view, KEYS, where), read(view, VALUES, where), positions


def write(view: KVView, where: Address, keys: Tensor, values: Tensor) -> None:
    for which, (stored, new) in enumerate(((view.keys, keys), (view.values, values))):
        scatter(stored, where, new if view.scales is None else encoded(new, view.scales[which, where[1]], stored.dtype))


def encoded(new: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The codes of `new`. `scales` broadcast to all of its axes but the last."""
    largest = torch.finfo(dtype).max
    return (new / scales[..., None]).clamp_(-largest, largest).to(dtype)


def _widened(codes: Tensor) -> Tensor:
    return codes if codes.itemsize == 8 else codes.float()
