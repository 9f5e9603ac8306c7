import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_compile.kernels import low_bit
from sfi_compile.kernels.common.addressing_reference import address, scatter
from sfi_compile.kernels.common.step import BLOCK, Batch
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.low_bit.addressing_reference import centres_of, edge_places, levels_of
from sfi_compile.kernels.sampled import rotation_for

_LEAST, _LARGEST = torch.finfo(torch.bfloat16).tiny, torch.finfo(torch.bfloat16).max


def encode(view: KVView, new: KVView, batch: Batch, width: int, offsets: Tensor | None = None) -> None:
    """Writes each row's last `batch.queries` positions, at most `width`, which `new` has from its `offsets` on.

    A row that `is_new` has nothing in its edges yet.
    """
    assert view.codes is not None and view.sketch is not None
    for row in batch.lengths.nonzero()[:, 0].tolist():
        span, (keys, values) = new_positions(new, batch, row, offsets)
        if not span:
            continue
        positions = torch.arange(span.start, span.stop, device=keys.device)
        _store_centres(view, batch, row, span, keys)
        is_edge = (positions < low_bit.SINK) | (positions >= span.stop - view.keys.shape[2] + low_bit.SINK)
        for edges, own in ((view.keys, keys), (view.values, values)):
            edges[int(batch.slots[row]), :, edge_places(view, positions[is_edge])] = own[:, is_edge].to(edges.dtype)
        blocks = range(span.start // BLOCK, (span.stop - 1) // BLOCK + 1)
        halved = keys.float() / 2 - centres_of(view, row, blocks)[:, positions // BLOCK - blocks.start] / 2
        key_codes, key_scales, top_scales = quantised(halved, 1 / view.sketch.balance[0, :, None], view.codes.key_bits)
        value_codes, value_scales, _ = quantised(values.float(), 1.0, low_bit.VALUE_BITS)
        key_middle, key_top, key_last = planes_of(key_codes, view.codes.key_bits)
        where = address(view, row, positions)
        scatter(view.codes.lines, where, torch.cat([key_middle, *planes_of(value_codes, 6), key_last], 2))
        scatter(view.codes.scales, where, rounded(torch.cat([2 * key_scales, value_scales], 2)).view(torch.int32))
        scatter(view.sketch.codes, where, key_top)
        scatter(view.sketch.scales, where, rounded(2 * top_scales).view(torch.int16))


def new_positions(new: KVView, batch: Batch, row: int, offsets: Tensor | None) -> tuple[range, tuple[Tensor, Tensor]]:
    """A row's new positions, and their K and V."""
    stop, count = int(batch.lengths[row]), 1 if batch.queries is None else int(batch.queries[row])
    own = slice(first := 0 if offsets is None else int(offsets[row]), first + count)
    return range(stop - count, stop), (new.keys[row, :, own], new.values[row, :, own])


def _store_centres(view: KVView, batch: Batch, row: int, span: range, keys: Tensor) -> None:
    """Gives each block that the span begins the mean of the newest keys at its end."""
    assert view.sketch is not None
    has_edges = batch.is_new is None or not batch.is_new[row]
    for first in range(span.start + -span.start % BLOCK, span.stop, BLOCK):
        end = min(first + BLOCK, span.stop)
        begin = max(end - BLOCK, span.start)
        oldest = min(max(end - low_bit.NEWEST, 0), begin) if has_edges else begin
        earlier = view.keys[
            int(batch.slots[row]), :, edge_places(view, torch.arange(oldest, begin, device=keys.device))
        ]
        mean = torch.cat([earlier, keys[:, begin - span.start : end - span.start]], 1).double().mean(1)
        shares = F.pad(mean.nan_to_num(0, 0, 0), (0, BLOCK * view.sketch.centres.shape[3] - mean.shape[1]))
        where = address(view, row, torch.arange(first, first + BLOCK, device=keys.device))
        scatter(view.sketch.centres, where, shares.view(len(shares), BLOCK, -1))


def quantised(lines: Tensor, factors: Tensor | float, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    """The codes of the lines times those factors, their scale, and the scale of their top bits alone."""
    rotation = rotation_for(lines.shape[2], lines.device).float()
    unit = lines.abs().amax(2, keepdim=True).clamp(min=_LEAST)
    rotated = lines / unit * factors @ rotation[: lines.shape[2]]
    peak = rotated.abs().amax(2, keepdim=True).clamp(min=_LEAST)
    rotated /= peak
    # The u whose level is the element's.
    u = (rotated * (low_bit.top_level(bits) * 6.75**0.5)).asinh().div(3).sinh() * (2 / 3**0.5)
    codes = (u * 2 ** (bits - 1)).round().nan_to_num().int() + 2 ** (bits - 1)
    squares = rotated.square().sum(2, keepdim=True) * peak

    def scale_for(levels: Tensor) -> Tensor:
        return squares / (levels * rotated).sum(2, keepdim=True).clamp(min=1)

    scale, top_scale = scale_for(levels_of(codes, bits)) / len(rotation), scale_for((codes >> bits - 2) - 1.5)
    return codes, scale * unit, top_scale / len(rotation) ** 0.5 * unit


def planes_of(codes: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    """The middle, top and last bits."""
    quarters, shifts = codes.unflatten(2, (4, -1)), torch.arange(0, 8, 2, device=codes.device)[:, None]
    middle = quarters >> bits - 6 & 15
    top, last = (quarters >> bits - 2 << shifts).sum(2) - 128, ((quarters & 3) << shifts).sum(2)
    return (middle[:, :, ::2] | middle[:, :, 1::2] << 4).flatten(2), top, last if bits == 8 else last[..., :0]


def rounded(scales: Tensor) -> Tensor:
    return scales.clamp(max=_LARGEST).bfloat16()
