import torch
from torch import Tensor

from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.common.addressing_reference import KEYS, VALUES, address, read, write
from sfi_compile.kernels.common.step import Batch
from sfi_compile.kernels.common.view import KVView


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


def keep_paths(views: list[KVView], addresses: Tensor, lengths: Tensor, paths: Tensor) -> None:
    """Moves the accepted tokens of each row's tree up behind its root, at which its length ends.

    `paths` [B, W] has their places in the tree, and then repeats the last. The views are alike, and `addresses` [L, 2]
    has those of each.
    """
    for row, (length, path) in enumerate(zip(lengths.tolist(), paths, strict=True)):
        depths = (path > torch.arange(len(path), device=path.device)).nonzero()[:, 0]
        for view in views if length and len(depths) else ():
            sources, targets = (address(view, row, length - 1 + each) for each in (path[depths], depths))
            write(view, targets, read(view, KEYS, sources), read(view, VALUES, sources))
