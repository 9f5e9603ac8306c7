import torch
from torch import Tensor

from sfi_compile.kernels.view import KVView

_Index = int | slice | Tensor


def address(view: KVView, row: int, heads: int | slice, positions: slice | Tensor) -> tuple[_Index, _Index, _Index]:
    """An index into K or V with its heads first."""
    if view.pages is None:
        return heads, row, positions
    if isinstance(positions, slice):
        positions = torch.arange(positions.start, positions.stop, device=view.pages.device)
    page = view.keys.shape[2]
    return heads, view.pages[row, positions // page], positions % page


def read(view: KVView, row: int, heads: int | slice, positions: slice | Tensor) -> tuple[Tensor, Tensor]:
    """K and V, in float32 at least."""
    index, dtype = address(view, row, heads, positions), torch.float64 if view.keys.itemsize == 8 else torch.float32
    keys, values = (stored.transpose(0, 1)[index].to(dtype) for stored in (view.keys, view.values))
    if view.scales is None:
        return keys, values
    return keys * view.scales[0, heads, None, None], values * view.scales[1, heads, None, None]


def encoded(new: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """From [..., H, positions, size], and a scale for each head."""
    largest = torch.finfo(dtype).max
    return (new / scales[..., None, None]).clamp_(-largest, largest).to(dtype)


def write(view: KVView, row: int, heads: int | slice, positions: slice | Tensor, keys: Tensor, values: Tensor) -> None:
    for which, (stored, new) in enumerate(((view.keys, keys), (view.values, values))):
        if view.scales is not None:
            new = encoded(new, view.scales[which, heads], stored.dtype)
        if stored.stride(1) == 0:  # one head that poses as several
            stored, new = stored[:, :1], new[:1]
        stored.transpose(0, 1)[address(view, row, heads, positions)] = new.to(stored.dtype)
