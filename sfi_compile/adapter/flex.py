"""Evaluates flex_attention's mask and score functions for one query token, inside a rewritten graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sfi_compile.torch_private.graphs import indexing_under_vmap


def evaluate(
    function: Callable[..., Tensor], captured: Sequence[Any], sizes: Sequence[int], like: Tensor, takes_score: bool
) -> Tensor:
    """The function's values, of `sizes` [rows, heads, 1, length]. A score function sees zeros, so gives its bias."""
    scores = [like.new_zeros((), dtype=torch.float32)] * takes_score

    def at(*indices: Tensor) -> Tensor:
        return function(*scores, *indices, *captured)

    for axis in reversed(range(4)):
        at = torch.vmap(at, tuple(0 if each == axis else None for each in range(4)))
    with indexing_under_vmap():
        return at(*(torch.arange(size, dtype=torch.int32, device=like.device) for size in sizes))


def apply_blocks(allowed: Tensor, tables: Sequence[Any], block_size: int) -> Tensor:
    """The valid positions. As in flex_attention's kernel, the mask function decides only in the partial blocks."""
    length, device = allowed.shape[-1], allowed.device
    blocks = torch.arange((length + block_size - 1) // block_size, device=device)

    def listed(counts: Tensor, indices: Tensor) -> Tensor:
        is_entry = torch.arange(indices.shape[-1], device=device) < counts[:, :, :1, None]
        by_block = ((indices[:, :, :1, :, None] == blocks) & is_entry[..., None]).any(-2)
        return by_block.index_select(-1, torch.arange(length, device=device) // block_size)

    valid = allowed & listed(*tables[:2])
    return valid if tables[2] is None else valid | listed(*tables[2:])
