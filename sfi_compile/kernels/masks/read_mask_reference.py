import torch
from torch import Tensor

from sfi_compile.kernels.common.addressing_reference import KEYS, address, read
from sfi_compile.kernels.common.step import Batch
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.masks import PROBES, Trail, masked_from


def read_mask(mask: Tensor | None, probed: KVView, batch: Batch, trail: Trail) -> None:
    """Turns the last step's `batch` into this one's. `mask` is [B, T], and None if all T positions are valid.

    A row is new unless the last step finished, its valid positions are the same plus the next one, and its probes are
    unchanged.
    """
    assert batch.firsts is not None and batch.positions is not None and batch.is_new is not None
    for row in range(len(batch.slots)):
        if mask is None:
            valid = torch.arange(probed.keys.shape[2], device=batch.slots.device)
        else:
            valid = torch.nonzero(mask[row] if mask.dtype == torch.bool else mask[row] > masked_from(mask.dtype))[:, 0]
        length, before = len(valid), int(batch.lengths[row])
        first, end = (int(valid[0]), int(valid[-1]) + 1) if length else (0, 0)
        first = first if end - first == length else -1
        grown = (int(batch.firsts[row]), before + 1, int(trail.ends[row]) + 1)
        continues = bool(trail.closed[row]) and before > 0 and (first, length, end) == grown
        if first < 0:
            continues = continues and torch.equal(valid[:-1].int(), batch.positions[row, :before])
            batch.positions[row, :length] = valid
        continues = continues and torch.equal(_probes(probed, batch, row), trail.probes[row].float())
        batch.firsts[row], batch.lengths[row], batch.is_new[row] = first, length, not continues
        trail.ends[row], trail.closed[row] = end, 0
        trail.restarts[row] = 0 if continues or not length else trail.restarts[row] + 1


def save_probes(probed: KVView, batch: Batch, trail: Trail) -> None:
    """Saves the keys by which the next step checks each row. It is the last thing in a step."""
    trail.closed.fill_(1)
    for (row,) in torch.nonzero(batch.lengths).tolist():
        trail.probes[row] = _probes(probed, batch, row)


def _probes(probed: KVView, batch: Batch, row: int) -> Tensor:
    newest = int(batch.lengths[row]) - 1
    logical = newest - newest * torch.arange(PROBES, device=batch.slots.device) // PROBES
    return read(probed, KEYS, address(probed, row, batch.positions_of(row, logical)))
