import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_compile.kernels.common.addressing_reference import KEYS, address, read, scatter
from sfi_compile.kernels.common.step import BLOCK, Batch
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.sampled import padded_size, rotation_for
from sfi_compile.kernels.sampled.constants import BITS, HASH_MIXER, LEVEL_WIDTH, SPREAD_FLOOR

_AT_A_TIME = 64  # blocks, which bounds the memory that this takes


def sketch_blocks(view: KVView, spans: list[range]) -> None:
    """Sketches those blocks of each row. The rows hold no padding."""
    for row, span in enumerate(spans):
        sketch_row(view, None, row, span)


def sketch_row(view: KVView, batch: Batch | None, row: int, span: range) -> None:
    assert view.sketch is not None
    rotation = rotation_for(view.keys.shape[3], view.keys.device).float()
    size, middle = len(rotation), 2 ** (BITS - 1)
    for first in span[::_AT_A_TIME]:
        stop = min(first + _AT_A_TIME, span.stop)
        # Each block's centre is the mean of the one before. Before the first, that is itself again.
        logical = torch.arange((first - 1) * BLOCK, stop * BLOCK, device=rotation.device)
        logical = logical.where(logical >= 0, logical + BLOCK)
        keys = read(view, KEYS, address(view, row, batch.positions_of(row, logical) if batch else logical)).float()
        blocks = F.pad(keys, (0, size - keys.shape[2])).unflatten(1, (-1, BLOCK))
        centres = blocks[:, :-1].mean(2).to(view.sketch.centres.dtype)
        centred, spread = in_spreads((blocks[:, 1:] - centres[:, :, None]).flatten(1, 2) / balance_in(view, row))
        rotated = centred @ rotation / size**0.5
        levels = ((rotated / LEVEL_WIDTH).floor() + middle).nan_to_num().clamp(0, 2 * middle - 1)
        scales = spread * size / ((levels - middle + 0.5) * rotated).sum(2, keepdim=True).clamp(min=1)
        places = 2.0 ** torch.arange(0, 8, BITS, device=keys.device)[:, None]
        codes = (levels.unflatten(2, (len(places), -1)) * places).sum(2).sub(128)
        where = address(view, row, logical[BLOCK:])
        scatter(view.sketch.codes, where, codes)
        scatter(view.sketch.scales, where, scales.view(torch.int32) + 2**15 >> 16)
        scatter(view.sketch.centres, where, F.pad(centres, (0, max(BLOCK - size, 0))).view(*codes.shape[:2], -1))
        if view.sketch.hashes is not None:
            scatter(view.sketch.hashes, where, hashed(keys[:, BLOCK:]))


def balance_in(view: KVView, row: int) -> Tensor:
    """The row's balance [H, 1, padded size]."""
    assert view.sketch is not None
    balance = view.sketch.balance[0 if view.sketch.hashes is None else row, :, None]
    return F.pad(balance, (0, padded_size(balance.shape[2]) - balance.shape[2]), value=1)


def hashed(keys: Tensor) -> Tensor:
    """The hashes of float32 keys. The sum wraps round at 32 bits, of which the upper half is kept."""
    bits, odd = keys.view(torch.int32), 2 * torch.arange(keys.shape[-1], dtype=torch.int32, device=keys.device) + 1
    terms = (bits ^ (bits >> 15 & 2**17 - 1)) * (odd * HASH_MIXER)
    return (terms.sum(-1, keepdim=True) >> 16).short()


def in_spreads(lines: Tensor) -> tuple[Tensor, Tensor]:
    """Each line over its root mean square, rounded to float16, and that root mean square."""
    spread = lines.square().mean(-1, keepdim=True).sqrt().clamp(min=SPREAD_FLOOR)
    return (lines / spread).half().float(), spread
