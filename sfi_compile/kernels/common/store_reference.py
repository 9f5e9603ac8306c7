import torch

from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.common.addressing_reference import address, write
from sfi_compile.kernels.common.step import Batch


def store_kv(attention: Attention, batch: Batch) -> None:
    """Writes `attention.new`, if given, to each row's last positions."""
    if (new := attention.new) is None:
        return
    for row, length in enumerate(batch.lengths.tolist()):
        if length:
            count = 1 if batch.queries is None else int(batch.queries[row])
            positions = batch.positions_of(row, torch.arange(length - count, length, device=new.keys.device))
            where = address(attention.view, row, positions)
            write(attention.view, where, new.keys[row, :, :count], new.values[row, :, :count])
