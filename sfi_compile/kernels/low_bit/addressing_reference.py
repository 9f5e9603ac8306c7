"""How the references read one row of a view that has codes. Positions are [T] for all heads, or [H, T]."""

import torch
from torch import Tensor

from sfi_compile.kernels import low_bit
from sfi_compile.kernels.common.addressing_reference import address, gather
from sfi_compile.kernels.common.step import BLOCK, Batch, round_up
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.sampled import padded_size, rotation_for


def decoded(view: KVView, row: int, positions: Tensor) -> tuple[Tensor, Tensor]:
    """K and V [H, T, size] in float32, as the codes give them."""
    assert view.codes is not None and view.sketch is not None
    where, (key_size, value_size) = address(view, row, positions), (view.keys.shape[3], view.values.shape[3])
    key_middle, value_middle, value_top, key_last = line_parts(view, gather(view.codes.lines, where))
    scales, largest = gather(view.codes.scales, where).view(torch.bfloat16).float(), torch.finfo(view.keys.dtype).max
    keys = (
        turned_back(key_middle, gather(view.sketch.codes, where), key_last, key_size) * view.sketch.balance[0, :, None]
    )
    centres = centres_of(view, row, range(round_up(int(positions.max()) + 1, BLOCK) // BLOCK))
    keys = keys * scales[..., :1] + centres[where[1], positions // BLOCK]
    values = turned_back(value_middle, value_top, key_last[..., :0], value_size) * scales[..., 1:]
    return keys.clamp_(-largest, largest), values.clamp_(-largest, largest)


def line_parts(view: KVView, lines: Tensor) -> tuple[Tensor, ...]:
    """The key's and the value's four-bit planes, the value's top bits, and the key's last."""
    assert view.codes is not None
    key_width, value_width = (padded_size(each.shape[3]) // 4 for each in (view.keys, view.values))
    return lines.split([2 * key_width, 2 * value_width, value_width, key_width * (view.codes.key_bits == 8)], 2)


def read_coded(view: KVView, batch: Batch, row: int, positions: Tensor) -> tuple[Tensor, Tensor]:
    """K and V as attention sees them: from the edges where those have them."""
    is_edge = (positions < low_bit.SINK) | (positions >= int(batch.lengths[row]) - low_bit.NEWEST)
    heads = torch.arange(view.keys.shape[1], device=positions.device)[:, None]
    places = int(batch.slots[row]), heads, edge_places(view, positions)
    keys, values = decoded(view, row, positions)
    return view.keys[places].where(is_edge[..., None], keys), view.values[places].where(is_edge[..., None], values)


def edge_places(view: KVView, positions: Tensor) -> Tensor:
    return positions.where(positions < low_bit.SINK, low_bit.SINK + positions % (view.keys.shape[2] - low_bit.SINK))


def centres_of(view: KVView, row: int, blocks: range) -> Tensor:
    """The centres [H, blocks, D], in float32."""
    assert view.sketch is not None
    positions = torch.arange(blocks.start * BLOCK, blocks.stop * BLOCK, device=view.keys.device)
    shares = gather(view.sketch.centres, address(view, row, positions))
    return shares.view(len(shares), len(blocks), -1)[..., : view.keys.shape[3]].float()


def levels_of(codes: Tensor, bits: int) -> Tensor:
    u = codes * 2.0 ** (1 - bits) - 1
    return u * (1 + u * u)


def turned_back(middle: Tensor, top: Tensor, last: Tensor, size: int) -> Tensor:
    front, back = middle.view(torch.uint8).chunk(2, 2)
    codes = _pairs(top.view(torch.uint8) ^ 128) << 4 | torch.cat([front & 15, front >> 4, back & 15, back >> 4], 2)
    levels = levels_of(codes << 2 | _pairs(last.view(torch.uint8)), 8) if last.shape[2] else levels_of(codes, 6)
    return levels.float() @ rotation_for(size, top.device)[:size].float().T


def _pairs(plane: Tensor) -> Tensor:
    return torch.cat([plane >> shift & 3 for shift in range(0, 8, 2)], 2)
